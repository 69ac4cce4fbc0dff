"""What setup.py, CMake and pip share about building the library."""
