from autofit.cli.main import main

main()
