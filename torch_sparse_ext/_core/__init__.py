"""What every operator call needs: the library, formats, arguments and fakes."""
