"""What opens the files of earlier releases. Nothing else may depend on their ways."""
