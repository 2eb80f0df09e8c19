from homespun.cli.commands import main

main()
