"""Builds HTML and SVG as a tree. A string is always text in it, whatever characters it holds."""

from xml.etree.ElementTree import Element, SubElement

from graphkiln.cli.terminal import printable


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """`"div.tile.wide"` has two classes. An underscore in an attribute's name stands for a hyphen."""
    name, *classes = name.split(".")
    spelt = {key.replace("_", "-"): _spell(value) for key, value in attributes.items()}
    element = Element(name, spelt | ({"class": " ".join(classes)} if classes else {}))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element


def with_tooltip(shape: Element, *lines: str) -> Element:
    SubElement(shape, "title").text = "\n".join(map(printable, lines))
    return shape


def _spell(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)
