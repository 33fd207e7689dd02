from beam3r.cli import main

main()
