from sacctl.cli.main import main

main()
