"""`thrud serve`. Users import it as `thrud.serve`."""
