from steerguard.cli import main

main()
