"""The model, its optimizer and its teachers: turns a batch into weight updates."""
