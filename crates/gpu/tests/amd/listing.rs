//! Reads clang's assembly, whose comments say which loop each instruction is in and which line it came from.

use std::collections::BTreeMap;

use unisono_gpu::compiler::Source;

#[derive(Debug)]
pub struct Instruction {
    pub text: String,
    pub function: String,
    /// Whether other code can jump here.
    pub starts_block: bool,
    /// The header of the outermost loop around it.
    outer_loop: Option<String>,
    /// The source's functions that it was inlined through, innermost first.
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

    pub fn is_in(&self, function: &str) -> bool {
        self.origins.iter().any(|origin| origin == function)
    }

    pub fn is_spill(&self) -> bool {
        self.text.contains("Spill") || self.text.contains("Reload")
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
            let (file, line) = (functions.get(parts.next()?)?, parts.next()?.parse::<usize>().ok()?);
            Some(file.get(line.checked_sub(1)?)?.to_string())
        };
        let (mut function, mut label, mut outer_loop, mut origins) = ("", "", None::<&str>, Vec::new());
        let (mut outermost, mut starts_block, mut instructions) = (BTreeMap::new(), true, Vec::new());
        for line in assembly.lines() {
            let after = |words| line.split_once(words)?.1.split(' ').next();
            if line.starts_with(".LBB") || line.starts_with("; %bb") {
                (label, outer_loop, starts_block) = (&line[2..line.find(':').unwrap()], None, true);
            } else if line.starts_with("_Z") || line.starts_with("unisono_") {
                function = line.split(':').next().unwrap();
            }
            // A loop's header names the loops around it, from the outermost in.
            outer_loop = outer_loop.or(after("Parent Loop ")).or(after("in Loop: Header="));
            if line.contains("Loop Header: Depth") {
                outermost.insert(label.to_owned(), outer_loop.unwrap_or(label).to_owned());
                outer_loop = Some(label);
            }
            if line.starts_with("\t.loc") {
                origins = line.split(' ').filter_map(origin).collect();
            } else if let Some(text) = line.strip_prefix('\t').filter(|text| !text.starts_with(['.', ';'])) {
                instructions.push(Instruction {
                    text: text.to_owned(),
                    function: function.to_owned(),
                    starts_block: std::mem::take(&mut starts_block),
                    outer_loop: outer_loop.map(str::to_owned),
                    origins: origins.clone(),
                });
            }
        }
        for instruction in &mut instructions {
            instruction.outer_loop = instruction.outer_loop.take().map(|header| outermost[&header].clone());
        }
        Self { unit: source.name.to_owned(), instructions }
    }

    /// All the instructions of each outermost loop that holds a wanted one.
    pub fn loops_with(&self, is_wanted: impl Fn(&Instruction) -> bool) -> Vec<Vec<&Instruction>> {
        let mut loops = BTreeMap::<_, Vec<_>>::new();
        for instruction in self.instructions.iter().filter(|instruction| instruction.outer_loop.is_some()) {
            loops.entry(&instruction.outer_loop).or_default().push(instruction);
        }
        loops.into_values().filter(|all| all.iter().any(|instruction| is_wanted(instruction))).collect()
    }
}
