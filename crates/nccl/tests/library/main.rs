//! Drives the built library as its users do: from C, from Python, and through its headers and package files.

mod built;
mod comm_id;
mod from_c;
mod from_python;
mod package;
