//! Reads clang's assembly, whose comments say which line each instruction came from.

use std::collections::BTreeMap;

use unisono_gpu::compiler::Source;

#[derive(Debug)]
pub struct Instruction {
    pub text: String,
    pub function: String,
    /// Whether other code can jump here.
    pub starts_block: bool,
    /// The files and functions that it was inlined through.
    origins: Vec<String>,
}

impl Instruction {
    pub fn is(&self, kind: &str) -> bool {
        self.text.starts_with(kind)
    }

    /// Whether it is of this kind, and moves 16 bytes.
    pub fn is_wide(&self, kind: &str) -> bool {
        ["_dwordx4", "_b128"].iter().any(|width| self.is(&format!("{kind}{width}")))
    }

    pub fn is_in(&self, file_or_function: &str) -> bool {
        self.origins.iter().any(|origin| origin == file_or_function)
    }

    pub fn uses_stack(&self) -> bool {
        ["scratch_", "buffer_load", "buffer_store"].iter().any(|kind| self.is(kind))
    }
}

pub struct Listing {
    pub unit: String,
    pub instructions: Vec<Instruction>,
}

/// For each file, the function that each of its lines is in.
fn functions_by_line<'a>(source: &Source<'a>) -> BTreeMap<&'a str, Vec<&'a str>> {
    let name = |line: &'a str| line.split_once("UNISONO_DEVICE")?.1.split_once('(')?.0.rsplit(' ').next();
    let by_line = |text: &'a str| {
        let follow = |current: &mut &'a str, line| {
            *current = name(line).unwrap_or(current);
            Some(*current)
        };
        text.lines().scan("", follow).collect()
    };
    source.headers.iter().map(|&(file, text)| (file, by_line(text))).collect()
}

impl Listing {
    pub fn read(source: &Source, assembly: &str) -> Self {
        let functions = functions_by_line(source);
        let origin = |place: &str| {
            let mut parts = place.trim_start_matches("./").split(':');
            let (file, line) = (parts.next()?, parts.next()?.parse::<usize>().ok()?);
            Some([file, functions.get(file)?.get(line.checked_sub(1)?)?].map(str::to_owned))
        };
        let (mut function, mut origins) = ("", Vec::new());
        let (mut starts_block, mut instructions) = (true, Vec::new());
        for line in assembly.lines() {
            if line.starts_with(".LBB") || line.starts_with("; %bb") {
                starts_block = true;
            } else if line.starts_with("_Z") || line.starts_with("unisono_") {
                function = line.split(':').next().unwrap();
            }
            if line.starts_with("\t.loc") {
                origins = line.split(' ').filter_map(origin).flatten().collect();
            } else if let Some(text) = line.strip_prefix('\t').filter(|text| !text.starts_with(['.', ';'])) {
                instructions.push(Instruction {
                    text: text.to_owned(),
                    function: function.to_owned(),
                    starts_block: std::mem::take(&mut starts_block),
                    origins: origins.clone(),
                });
            }
        }
        Self { unit: source.name.to_owned(), instructions }
    }
}
