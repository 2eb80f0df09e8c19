"""The HTTP server: OpenAI's and KoboldAI's interfaces and one web page, over one engine."""
