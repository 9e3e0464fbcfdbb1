from fedsim.cli.app import main

main()
