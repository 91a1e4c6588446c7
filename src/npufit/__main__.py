from npufit.cli import main

main()
