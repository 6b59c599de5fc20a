"""A plan's linked passes with a call's tables: the one way in which a backend comes by them, checked."""

from attnspec.backends.links.binding import BoundLinks, Rows, bind_links, check_table, on_host, placed

__all__ = ["BoundLinks", "Rows", "bind_links", "check_table", "on_host", "placed"]
