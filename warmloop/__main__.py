from warmloop.cli import main

main()
