//! Draws one round of a plan as text. What is too long for a screen is shown by its ends.

use unisono_plan::{Operand, Phase, Plan, Step, Topology};

const MOST_COLUMNS: usize = 8;
const MOST_PHASES: usize = 24;
const MOST_STEPS: usize = 3;
const MOST_OPERANDS: usize = 4;

/// The texts of all items, or of `most` from both ends with `gap` of the number left out between them.
fn ends<T>(
    items: &[T],
    most: usize,
    text: impl Fn(usize, &T) -> String,
    gap: impl Fn(usize) -> String,
) -> Vec<String> {
    let left_out = items.len().saturating_sub(most);
    let hidden = most.div_ceil(2)..most.div_ceil(2) + left_out;
    let shown = items.iter().enumerate().filter_map(|(index, item)| match hidden.contains(&index) {
        true => (index == hidden.start).then(|| gap(left_out)),
        false => Some(text(index, item)),
    });
    shown.collect()
}

/// A row for each phase and a column for each of some ranks, `rank` among them, with whom it signals.
pub fn messages(topology: &Topology, rank: usize, plan_of: impl Fn(usize) -> Plan) -> String {
    let (order, last) = (topology.order(), topology.machines() - 1);
    let mut ranks = order.to_vec();
    if ranks.len() > MOST_COLUMNS {
        let firsts = [1, last / 2, last].map(|machine| topology.members(machine.min(last))[0]);
        ranks = firsts.into_iter().chain([order[0], order[1], order[order.len() - 1], rank]).collect();
        ranks.sort_by_key(|&rank| (topology.machine_of(rank), rank));
        ranks.dedup();
    }
    let first = plan_of(0);
    let mut columns = vec![vec![String::new(); 2]];
    columns[0].extend(ends(
        &first.phases,
        MOST_PHASES,
        |number, _| format!("phase {number}"),
        |_| "...".into(),
    ));
    for rank in ranks {
        let mut column = vec![format!("host {}", topology.machine_of(rank)), format!("rank {rank}")];
        column.extend(ends(
            &plan_of(rank).phases,
            MOST_PHASES,
            |_, phase| cell(topology, rank, phase),
            |_| "...".into(),
        ));
        columns.push(column);
    }
    let mut text =
        "Whom each rank signals, in memory (->) or over the network (=>), and how many slots it fills:\n"
            .to_owned();
    for row in 0..columns[0].len() {
        let padded = |column: &Vec<String>| {
            format!("{:1$}", column[row], column.iter().map(String::len).max().unwrap_or(0))
        };
        text += &format!("  {}\n", columns.iter().map(padded).collect::<Vec<_>>().join(" | ").trim_end());
    }
    text
}

fn cell(topology: &Topology, rank: usize, phase: &Phase) -> String {
    let (mut far, mut near): (Vec<usize>, Vec<usize>) =
        phase.signals.iter().partition(|&&peer| !topology.share_machine(rank, peer));
    let arrows = [("->", &mut near), ("=>", &mut far)].into_iter().filter(|(_, peers)| !peers.is_empty());
    let mut words: Vec<_> = arrows
        .map(|(arrow, peers)| {
            peers.sort_unstable();
            format!("{arrow}{}", ends(peers, 2, |_, peer| peer.to_string(), |_| "..".into()).join(","))
        })
        .collect();
    let destinations = phase.steps.iter().flat_map(|step| &step.destinations);
    let is_sent = |to: &&Operand| to.rank != rank;
    words.extend(
        Some(destinations.filter(is_sent).count())
            .filter(|&slots| slots > 0)
            .map(|slots| format!("x{slots}")),
    );
    words.extend(phase.network_reductions.first().map(|_| "=>reducer".to_owned()));
    if words.is_empty() && !phase.steps.is_empty() { "works".to_owned() } else { words.join(" ") }
}

/// One rank's steps, as assignments.
pub fn steps(rank: usize, plan: &Plan) -> String {
    let phases: Vec<_> =
        plan.phases.iter().enumerate().filter(|(_, phase)| !phase.steps.is_empty()).collect();
    let phase = |_, &(number, phase): &(usize, &Phase)| {
        let lines = ends(
            &phase.steps,
            MOST_STEPS,
            |_, step| assignment(rank, step),
            |more| format!("... {more} more"),
        );
        format!("  phase {number:<5} {}", lines.join(&format!("\n{:14}", "")))
    };
    let lines = ends(&phases, MOST_PHASES, phase, |more| format!("  ... {more} more phases"));
    match lines.is_empty() {
        true => format!("Rank {rank} moves no data."),
        false => format!(
            "The steps of rank {rank} (@ is at another rank, ~ a partial result):\n{}",
            lines.join("\n")
        ),
    }
}

fn assignment(rank: usize, step: &Step) -> String {
    let operand = |_, operand: &Operand| {
        let place = ["input", "output", "slot", "multicast"][operand.place as usize];
        let owner = if operand.rank == rank { String::new() } else { format!("@{}", operand.rank) };
        format!("{}{place}[{}]{owner}", if operand.partial { "~" } else { "" }, operand.index)
    };
    let list = |operands, between| {
        ends(operands, MOST_OPERANDS, operand, |more| format!("({more} more)")).join(between)
    };
    format!("{} = {}", list(&step.destinations, ", "), list(&step.sources, " + "))
}
