"""Speed, memory and quality, measured beside the tools that people would otherwise use."""
