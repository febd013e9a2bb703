from benchmarks.epidemics.compare import main

if __name__ == "__main__":
    main()
