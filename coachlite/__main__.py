from coachlite.cli.main import main

main()
