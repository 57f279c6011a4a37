//! The real compilers accept the kernels for every card from sm_70 to sm_121.
//!
//! Each kind of kernel is compiled once for each way through `arch/cuda.h`. Every other pair of a card and a compiler gets
//! a small kernel that uses all that differs between them.

use std::path::PathBuf;

use unisono_gpu::compiler::{Source, build, describe};
use unisono_gpu::one_sided::{HEADERS, with_host_call_source};
use unisono_testkit::{nvrtc_12, rerun, tools};

const CARDS: [u32; 10] = [70, 75, 80, 86, 89, 90, 100, 103, 120, 121];

const SAMPLE: Source = Source {
    name: "sample.cu",
    text: r#"
        #include "unisono/data/elements.h"
        using namespace unisono;
        template <class... Codecs>
        UNISONO_DEVICE u32 convert(u32 unit) {
          float values[4];
          ((Codecs::unpack(unit, values), values[0] *= 3, unit = Codecs::pack(values)), ...);
          return unit;
        }
        UNISONO_KERNEL(sample, u64, 32) {
          arch::await_previous_kernel();
          arch::acquire(args);
          arch::store_release(args, convert<Float16, BFloat16, Float8E4M3, Float8E5M2>(arch::load<u32>(args)));
          arch::admit_next_kernel();
        }
    "#,
    headers: HEADERS,
    defines: &[],
};

fn directory(release: &str) -> PathBuf {
    match release {
        "12.1" => nvrtc_12("12.1.105"),
        "12.8" => nvrtc_12("12.8.93"),
        _ => tools().cuda_libraries.clone(),
    }
}

/// Is true in a child that finds these compilers, and no GPU.
fn with_compilers(releases: &[&str]) -> bool {
    rerun(|command| {
        let path = std::env::join_paths(releases.iter().map(|release| directory(release))).unwrap();
        for variable in ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"] {
            command.env_remove(variable);
        }
        command.env("LD_LIBRARY_PATH", path);
    })
}

/// Checks what each card gets: machine code for a number, or assembly for 90 where that is `None`.
fn serves(release: &str, cards: &[u32], targets: &[Option<u32>]) {
    assert_eq!(cards.len(), targets.len());
    for (&card, target) in cards.iter().zip(targets) {
        let name = target.map_or("compute_90".to_owned(), |target| format!("sm_{target}"));
        assert_eq!(describe(card).unwrap(), format!("NVRTC {release} compiles for {name}"));
        let image = build(card, &SAMPLE, None).unwrap_or_else(|cause| panic!("sm_{card}: {cause}"));
        let is_assembly =
            String::from_utf8_lossy(&image).contains("\n.target sm_90") && image.ends_with(&[0]);
        assert!(if target.is_some() { image.starts_with(b"\x7fELF") } else { is_assembly }, "sm_{card}");
    }
}

/// The narrower exchanges are the widest's source with smaller numbers, so they are left out unless `is_thorough`.
fn all_compile(card: u32, traces: bool, is_thorough: bool) {
    let compiled = unisono_gpu::each_source(traces, |source| {
        let is_narrow =
            source.defines.iter().any(|define| ["UNISONO_WIDTH=2", "UNISONO_WIDTH=4"].contains(&&**define));
        (is_thorough || !is_narrow).then(|| {
            let image = build(card, source, None).unwrap_or_else(|cause| panic!("sm_{card}: {cause}"));
            assert!(image.starts_with(b"\x7fELF"), "{} for sm_{card}", source.name);
            source.name.to_owned()
        })
    });
    unisono_gpu::experts::with_source(|source| build(card, source, None))
        .unwrap_or_else(|cause| panic!("sm_{card}: {cause}"));
    assert!(compiled.contains(&Some("collectives.cu".to_owned())));
}

#[test]
fn cuda_12_1_serves_every_card_and_the_later_ones_with_assembly() {
    if with_compilers(&["12.1"]) {
        serves("12.1", &CARDS, &CARDS.map(|card| (card <= 90).then_some(card)));
        all_compile(70, false, false);
        with_host_call_source(|source| build(70, source, None)).unwrap_or_else(|cause| panic!("{cause}"));
    }
}

#[test]
fn cuda_12_8_serves_every_card_with_the_nearest_architecture() {
    if with_compilers(&["12.8"]) {
        serves("12.8", &CARDS, &[70, 75, 80, 86, 89, 90, 100, 100, 120, 120].map(Some));
        all_compile(103, false, false);
    }
}

#[test]
fn cuda_13_serves_every_card_but_volta() {
    if with_compilers(&["13.0"]) {
        serves("13.0", &CARDS[1..], &CARDS.map(Some)[1..]);
        all_compile(80, true, false);
        all_compile(90, false, true);
        assert!(unisono_gpu::compile_multicast(90).unwrap().starts_with(b"\x7fELF"));
    }
}

#[test]
fn a_card_that_one_compiler_refuses_gets_the_next() {
    if with_compilers(&["13.0", "12.8"]) {
        serves("13.0", &[75], &[Some(75)]);
        serves("12.8", &[70], &[Some(70)]);
    }
}

#[test]
fn a_card_that_nothing_serves_gets_one_sentence() {
    if with_compilers(&["13.0"]) {
        let refusal = |card| build(card, &SAMPLE, None).err().map(|cause| cause.to_string());
        let is_sentence = |text: &str, words| text.contains(words) && !text.contains('\n');
        assert!(is_sentence(&refusal(61).unwrap(), "is sm_61, and only sm_70 (Volta) and later"));
        match refusal(70) {
            Some(text) => assert!(is_sentence(&text, "pip install nvidia-cuda-nvrtc-cu12"), "{text}"),
            None => {
                assert!(describe(70).unwrap().contains("NVRTC 12"), "only a system-wide toolkit serves it")
            }
        }
    }
}
