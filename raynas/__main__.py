from raynas.cli import main

raise SystemExit(main())
