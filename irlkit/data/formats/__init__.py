"""Other tools' demonstrations, recognised from their contents. Nothing that a file names is run."""
