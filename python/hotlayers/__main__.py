from hotlayers._cli import main

raise SystemExit(main())
