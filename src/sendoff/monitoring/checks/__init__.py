"""The health checks that `sendoff doctor` runs, one module for each subject."""
