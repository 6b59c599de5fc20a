"""Pictures of a layout: in the terminal, in a notebook and in the HTML report."""
