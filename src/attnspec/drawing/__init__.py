"""Pictures of a layout: in the terminal, in a notebook and in the HTML report. Nothing here imports torch.

`panels.py` and `summary.py` gather what is to be drawn, from `analysis/`. A panel draws itself as text, and
`pictures.py` draws with matplotlib. `markup.py` and `report.py` fill the HTML templates of this folder.
"""
