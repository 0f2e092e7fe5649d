"""Basics for every package: element types, errors, primitives, backends, trees and files."""
