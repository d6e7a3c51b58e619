from yomind.cli import main

main()
