"""How one file is read: `fields` gives its fields Trimtab's names, and `files` finds the layout that they fit."""
