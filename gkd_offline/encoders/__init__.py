"""timm models behind one interface, and their weights."""
