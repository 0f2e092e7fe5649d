"""Element types, errors, primitives, the backend protocol, graphs, trees and safe writes."""
