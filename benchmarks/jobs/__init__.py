"""The jobs that the suites `features`, `commands` and `release` time."""
