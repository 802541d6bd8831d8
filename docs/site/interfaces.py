"""Runs Doxygen, cuts its XML down to the public names, and checks the comments of those names."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

COMPOUND_KINDS = ("class", "struct", "concept")


@dataclass
class Entry:
    """A name in the reference: a class, a struct, a concept, or a group of one name's overloads."""

    name: str
    kind: str


def text_of(element: Element, path: str) -> str:
    return "".join(part for found in element.findall(path) for part in found.itertext()).strip()


def comment_of(element: Element) -> str:
    return text_of(element, "briefdescription") + text_of(element, "detaileddescription")


def location_of(element: Element) -> tuple[str, int]:
    location = element.findall("location")[0]
    return location.attrib["file"], int(location.attrib["line"])


def is_public(member: Element) -> bool:
    """Whether users write this member's name. Special members with no comment are left out."""
    name, signature = text_of(member, "name"), text_of(member, "argsstring")
    if member.get("prot") == "private" or member.get("kind") == "friend" or name.endswith("_"):
        return False
    if re.search(r"= *delete", signature) or "For Tenure only." in comment_of(member):
        return False
    is_special = re.search(r"^(~|operator[=!]?=\()|= *default|\boverride\b", name + signature)
    return bool(comment_of(member)) or not is_special


def must_say_what_it_throws(member: Element) -> bool:
    signature = text_of(member, "argsstring")
    if member.get("kind") != "function" or re.search(r"noexcept|= *default", signature):
        return False
    if location_of(member)[0].endswith(".h"):
        return text_of(member, "type") == "tenure_status"
    return not text_of(member, "name").startswith("~")


def problems_of(element: Element) -> Iterator[str]:
    name = text_of(element, "name") or text_of(element, "compoundname")
    where = "{}:{}: ".format(*location_of(element))
    if not comment_of(element):
        yield f"{where}{name} has no comment"
    elif must_say_what_it_throws(element):
        has_list = element.find("detaileddescription//parameterlist") is not None
        if not has_list and not re.search(r"\b(Throws|Always returns) ", comment_of(element)):
            yield f"{where}{name} does not say what it throws or which statuses it returns"
    for value in element.findall("enumvalue"):
        if not comment_of(value):
            yield f"{where}{name}::{text_of(value, 'name')} has no comment"


def simplify_declaration(member: Element) -> None:
    """Takes out what tells a user nothing, and rewrites what Sphinx cannot parse."""
    member.set("inline", "no")
    for initializer in member.findall("initializer"):
        if re.search(r"^=? *\{ *\}$|\{ *\.|\[\]", text_of(member, "initializer")):
            member.remove(initializer)
    # Doxygen gives the type `void(*)`, where Breathe expects the name between `*` and `)`.
    written = text_of(member, "type")
    if written.endswith("(*)"):
        member.findall("type")[0].text = written.removesuffix(")")
        arguments = member.findall("argsstring")[0]
        arguments.text = ")" + text_of(member, "argsstring")


class Interfaces:
    """Doxygen's XML for the project at `root`, kept in the folder `output`."""

    def __init__(self, root: Path, output: Path) -> None:
        output.mkdir(parents=True, exist_ok=True)
        settings = f'@INCLUDE = docs/site/Doxyfile\nOUTPUT_DIRECTORY = "{output}"\n'
        done = subprocess.run(
            ["doxygen", "-"], input=settings, cwd=root, text=True, capture_output=True, check=False
        )
        self.problems = done.stderr.splitlines()
        self.folder = output / "xml"
        self.index = ElementTree.parse(self.folder / "index.xml").getroot()
        self.compounds = {
            text_of(listed, "name"): self._read(listed.attrib["refid"])
            for listed in self.index
            if listed.get("kind") in (*COMPOUND_KINDS, "namespace", "file")
        }

    def names_in(self, scope: str) -> list[str]:
        """The names in a namespace or a C header, in the order of their files and lines."""
        prefix = "" if scope.endswith(".h") else scope + "::"
        compound = self.compounds[scope]
        found = {
            prefix + text_of(member, "name"): location_of(member)
            for member in compound.iter("memberdef")
            if is_public(member)
        }
        for inner in compound.findall("innerclass"):
            if "::" not in str(inner.text).removeprefix(prefix):
                found[str(inner.text)] = location_of(self.compounds[str(inner.text)])
        return sorted(found, key=found.__getitem__)

    def publish(self, name: str) -> Entry:
        """Writes the XML that Breathe will read for one name, and notes what its comments lack."""
        compound = self.compounds.get(name)
        if compound is None or compound.get("kind") not in COMPOUND_KINDS:
            compound = self._group_overloads(name)
        else:
            self.problems += problems_of(compound)
        for section in compound.findall("sectiondef"):
            # Static functions make the object, so they belong at the top, as in the source.
            if section.get("kind") == "public-static-func":
                section.set("kind", "user-defined")
                SubElement(section, "header").text = "Static Functions"
            section[:] = [part for part in section if part.tag == "header" or is_public(part)]
            for member in section.findall("memberdef"):
                self.problems += problems_of(member)
                simplify_declaration(member)
            if section.find("memberdef") is None:
                compound.remove(section)
        for hidden in compound.findall("derivedcompoundref") + compound.findall("innerclass"):
            compound.remove(hidden)
        self._write(compound.attrib["id"], "doxygen", [compound])
        if compound.get("kind") == "group" and compound.find(".//memberdef") is None:
            self.problems.append(f"{name} is exported, but Doxygen found no public declaration")
        return Entry(name, compound.attrib["kind"])

    def save_index(self) -> None:
        self._write("index", "doxygenindex", list(self.index))

    def _group_overloads(self, name: str) -> Element:
        """Breathe can pick overloads out of a namespace only by signature, so use a group."""
        scope, _, short_name = name.rpartition("::")
        members = list(self.compounds.get(name, Element("none")).iter("memberdef")) or [
            member
            for member in self.compounds[scope or "tenure.h"].iter("memberdef")
            if text_of(member, "name") == short_name
        ]
        identifier = "group_" + name.replace("::", "_1_1")
        group = Element("compounddef", id=identifier, kind="group")
        SubElement(group, "compoundname").text = name
        SubElement(group, "sectiondef", kind="func").extend(members)
        listed = SubElement(self.index, "compound", refid=identifier, kind="group")
        SubElement(listed, "name").text = name
        return group

    def _read(self, identifier: str) -> Element:
        return ElementTree.parse(self.folder / f"{identifier}.xml").getroot()[0]

    def _write(self, identifier: str, tag: str, children: list[Element]) -> None:
        root = Element(tag, version=self.index.attrib["version"])
        root.extend(children)
        ElementTree.ElementTree(root).write(self.folder / f"{identifier}.xml", encoding="utf-8")
