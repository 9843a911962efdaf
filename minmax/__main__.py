from minmax.cli import main

raise SystemExit(main())
