"""The files that traces come in, however an editor or a spreadsheet saved them."""
