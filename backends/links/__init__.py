"""Follows links that come with a call, as in `links`, `random` and `top`: what the backends share of that."""

from attnspec.backends.links.binding import BoundLinks, Rows, bind_links, check_table, on_host, placed

__all__ = ["BoundLinks", "Rows", "bind_links", "check_table", "on_host", "placed"]
