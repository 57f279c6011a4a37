//! `unisono plan`.

use crate::{fails, succeeds, unisono};

fn line<'a>(text: &'a str, start: &str) -> &'a str {
    text.lines().find(|line| line.starts_with(start)).unwrap_or_else(|| panic!("no {start:?} in:\n{text}"))
}

#[test]
fn a_large_cluster_gets_candidates_a_choice_a_verdict_and_a_picture() {
    let out = succeeds(&mut unisono("plan All_Reduce --ranks 1024 --hosts 128 --size 64kb --rank 77"));
    let chosen = line(&out, "Chosen: ").trim_start_matches("Chosen: ");
    assert!(line(&out, "* ").contains(chosen), "{out}");
    assert!(line(&out, "  ring/").ends_with("not the canonical order"), "{out}");
    assert!(line(&out, "  one-shot/").ends_with("too many connections"), "{out}");
    assert!(
        line(&out, "Checker: ").contains("sound on 1024 ranks") && out.contains("in the canonical order")
    );
    assert!(out.contains("| rank 77") && out.contains("| =>") && out.contains("output["), "{out}");
    assert!(out.lines().count() < 150, "{out}");
}

#[test]
fn the_layout_and_the_settings_change_the_choice() {
    let arguments = "plan all-reduce -n 64 --hosts 8 --round-robin -s 1G";
    let canonical = succeeds(&mut unisono(arguments));
    assert!(line(&canonical, "Note: ").contains("more network traffic"), "{canonical}");
    let free = succeeds(unisono(arguments).env("UNISONO_REPRODUCIBLE", "off"));
    assert!(!free.contains("Note: ") && free.contains("in an order of its own"), "{free}");
}

#[test]
fn any_candidate_can_be_shown() {
    let out = succeeds(&mut unisono("plan all-to-all --hosts 2,1,3 --plan pivot/simple/push"));
    assert!(line(&out, "Checker: ").starts_with("Checker: pivot/simple/push is sound on 6 ranks"), "{out}");
    assert!(succeeds(&mut unisono("plan barrier -n 1")).contains("moves no data"));
    let huge = succeeds(&mut unisono(
        "plan all-reduce -n 4096 --hosts 4096 --plan two-shot/simple/push -d uint8 --size 8",
    ));
    assert!(line(&huge, "Checker: ").contains("not run"), "{huge}");
}

#[test]
fn clusters_past_the_size_of_a_job_get_logarithmic_plans_too() {
    let out = succeeds(&mut unisono("plan reduce-scatter --hosts 1024x8 --size 64M"));
    assert!(line(&out, "Chosen: ").contains("halving"), "{out}");
}

#[test]
fn impossible_clusters_are_refused() {
    for (arguments, cause) in [
        ("all-reduce --ranks 99999999999999999999", "from 1 to 16384"),
        ("all-reduce --hosts 0", "from 1 to 16384"),
        ("all-reduce --hosts 16000,16000", "from 1 to 16384"),
        ("all-reduce --hosts 16000", "the most is 16384"),
        ("all-reduce --ranks 4 --hosts 5", "at least as many ranks"),
        ("all-reduce --ranks 4 --hosts 2,3", "lists 5 ranks"),
        ("all-reduce --size 2T", "--size must be"),
        ("all-reduce --rank 8", "--rank must be"),
        ("all-reduce --hosts 2 --plan ring/simple/pull", "choose from"),
        ("all-sort", "is no collective"),
    ] {
        fails(2, &mut unisono(&format!("plan {arguments}")), &[cause]);
    }
}

#[test]
fn links_between_gpus_change_the_choice_and_show_the_busiest_one() {
    let out = succeeds(&mut unisono("plan all-reduce --links NVLink -n 8 -s 64M"));
    assert!(out.contains("NVLink of 0.6 us and 371 GB/s") && out.contains("busiest link"), "{out}");
    assert!(line(&out, "* two-shot/simple/push").ends_with(" 112 MiB"), "{out}");
    assert!(line(&out, "  one-shot/simple/push").ends_with(" 448 MiB  too much traffic"), "{out}");
    assert!(line(&out, "  two-shot/simple/pull").ends_with("loads over the link"), "{out}");
    let out = succeeds(&mut unisono("plan broadcast --links pcie -n 72 -s 1G"));
    assert!(line(&out, "* relay/").ends_with(" 1 GiB"), "{out}");
    assert!(
        succeeds(&mut unisono("plan all-reduce --links nvlink --hosts 8 -s 64M --network rdma"))
            .contains("Chosen: two-level")
    );
    assert!(!succeeds(&mut unisono("plan all-reduce")).contains("busiest link"));
    fails(2, &mut unisono("plan all-reduce --links nvlink -n 73"), &["up to 72 GPUs"]);
}
