//! Holds each access to a flag against the code sequences of LLVM's AMDGPU memory model, at system scope.

use unisono_gpu::compiler::Source;
use unisono_gpu::driver::Architecture;
use unisono_gpu::one_sided::HEADERS;

use crate::listing::{Instruction, Listing};

struct Model {
    /// What makes a load, and a store, pass the caches.
    load_bits: &'static str,
    store_bits: &'static str,
    /// gfx1100's caches write through.
    write_back: Option<&'static str>,
    invalidate: &'static [&'static str],
    stores_are_done: &'static str,
}

const LOADS_ARE_DONE: &str = "vmcnt(0)";

fn model(architecture: Architecture) -> Model {
    match architecture {
        Architecture::Gfx(0x90a) => Model {
            load_bits: " glc",
            store_bits: "",
            write_back: Some("buffer_wbl2"),
            invalidate: &["buffer_invl2", "buffer_wbinvl1_vol"],
            stores_are_done: LOADS_ARE_DONE,
        },
        Architecture::Gfx(0x1100) => Model {
            load_bits: " glc",
            store_bits: "",
            write_back: None,
            invalidate: &["buffer_gl1_inv", "buffer_gl0_inv"],
            stores_are_done: "s_waitcnt_vscnt null, 0x0",
        },
        _ => Model {
            load_bits: " sc0 sc1",
            store_bits: " sc0 sc1",
            write_back: Some("buffer_wbl2 sc0 sc1"),
            invalidate: &["buffer_inv sc0 sc1"],
            stores_are_done: LOADS_ARE_DONE,
        },
    }
}

fn touches_memory(instruction: &Instruction) -> bool {
    instruction.is("global_") || instruction.is("flat_")
}

fn is_release(instruction: &Instruction) -> bool {
    touches_memory(instruction) && (instruction.is_in("store_release") || instruction.is_in("add_release"))
}

/// Whether the run holds these, in this order.
fn holds<'a>(mut run: impl Iterator<Item = &'a Instruction>, wanted: &[&str]) -> bool {
    wanted.iter().all(|text| run.any(|instruction| instruction.text.contains(text)))
}

/// Gives each kind of site that the instruction at `at` is, with whether it is right.
fn judge(model: &Model, all: &[Instruction], at: usize) -> Vec<(&'static str, bool)> {
    let this = &all[at];
    let is_in = |functions: &[&str]| functions.iter().any(|function| this.is_in(function));
    let before = || all[..at].iter().rev().take_while(|other| !touches_memory(other));
    let after = || all[at + 1..].iter().take_while(|other| !touches_memory(other) && !other.starts_block);
    let mut sites = Vec::new();
    // A load that the compiler has moved may bear its neighbour's line. A flag's is never narrower than 8 bytes.
    let is_narrow = this.is("global_load_dword ") || this.is("global_load_b32");
    if this.is("global_load")
        && (is_in(&["load_word"]) || !is_narrow && is_in(&["load_relaxed", "load_acquire"]))
    {
        sites.push(("load", this.text.contains(model.load_bits)));
    }
    if this.is("global_store") && is_in(&["store_relaxed", "store_release", "store_word"]) {
        sites.push(("store", this.text.contains(model.store_bits)));
    }
    if this.is("global_load") && is_in(&["load_acquire", "acquire_word"]) {
        sites.push(("acquire", holds(after(), &[&[LOADS_ARE_DONE], model.invalidate].concat())));
    }
    if is_release(this) {
        let backwards: Vec<_> = [model.stores_are_done].into_iter().chain(model.write_back).collect();
        // Two branches that both release may share one write-back, ahead of the first.
        let is_between = |other: &&Instruction| !touches_memory(other) || is_release(other);
        let is_written_back = holds(all[..at].iter().rev().take_while(is_between), &backwards);
        sites.push(("release", is_written_back && holds(before(), &[model.stores_are_done])));
    }
    if this.is(model.invalidate[0]) && this.is_in("acquire") {
        sites.push(("acquiring fence", holds(all[at..].iter().take(4), model.invalidate)));
    }
    if this.text.contains(model.write_back.unwrap_or(model.stores_are_done))
        && this.is_in("store_packet_after_reads")
    {
        sites.push((
            "releasing packet",
            holds(all[at..].iter().take_while(|other| !touches_memory(other)), &[model.stores_are_done]),
        ));
    }
    if this.is("s_barrier") {
        sites.push((
            "barrier",
            holds(before(), &[model.stores_are_done]) && holds(before(), &[LOADS_ARE_DONE]),
        ));
    }
    if this.is("s_sleep") {
        sites.push(("sleep", true));
    }
    sites
}

/// Each site's kind, and where it is if it is wrong.
fn sites(architecture: Architecture, listing: &Listing) -> Vec<(&'static str, Option<String>)> {
    let (model, all) = (model(architecture), &listing.instructions);
    let at = |at: usize| {
        let near = move || {
            let texts =
                all[at.saturating_sub(6)..all.len().min(at + 5)].iter().map(|near| near.text.as_str());
            format!("{}:\n{}", all[at].function, texts.collect::<Vec<_>>().join("\n"))
        };
        judge(&model, all, at).into_iter().map(move |(kind, is_right)| (kind, (!is_right).then(near)))
    };
    (0..all.len()).flat_map(at).collect()
}

pub fn check_all(architecture: Architecture, listings: &[Listing]) {
    for listing in listings {
        let sites = sites(architecture, listing);
        if let Some((kind, Some(place))) = sites.iter().find(|(_, wrong)| wrong.is_some()) {
            panic!("{architecture} has a wrong {kind} in {place}");
        }
        let everywhere = ["load", "store", "release", "barrier", "sleep"];
        let expected = match listing.unit.as_str() {
            "collectives.cu" => {
                [&everywhere[..], &["acquire", "acquiring fence", "releasing packet"]].concat()
            }
            "transfers.cu" => [&everywhere[..], &["acquiring fence", "releasing packet"]].concat(),
            unit if unit.starts_with("exchange") => [&everywhere[..], &["acquiring fence"]].concat(),
            "host_call.cu" => [&everywhere[..], &["acquire"]].concat(),
            _ => Vec::new(),
        };
        for kind in expected {
            assert!(
                sites.iter().any(|site| site.0 == kind),
                "{architecture}: {} has no {kind}",
                listing.unit
            );
        }
    }
}

#[test]
fn planted_relaxed_flags_are_noticed() {
    let text = r#"
        #include "unisono/arch.h"
        using namespace unisono;
        struct Args { u64 data, flag; };
        UNISONO_KERNEL(unisono_pass, Args, 64) {
          arch::store<u64>(args.data, arch::load_acquire(args.flag));
          arch::pause();
          arch::store_release(args.flag + 8, 1);
        }"#;
    let weaken = |text: &str| text.replace("detail::release();", "").replace("_ACQUIRE);", "_RELAXED);");
    let planted: Vec<_> = HEADERS.iter().map(|&(name, text)| (name, weaken(text))).collect();
    let headers: Vec<_> = planted.iter().map(|(name, text)| (*name, text.as_str())).collect();
    for architecture in Architecture::AMD {
        let source = Source { name: "planted.cu", text, headers: &headers, defines: &[] };
        let Some(listing) = crate::compile(architecture, &source) else { return };
        let wrong = sites(architecture, &listing).into_iter().filter(|(_, wrong)| wrong.is_some());
        assert_eq!(wrong.map(|(kind, _)| kind).collect::<Vec<_>>(), ["acquire", "release"], "{architecture}");
    }
}
