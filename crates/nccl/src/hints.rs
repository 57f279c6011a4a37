//! Turns `NCCL_ALGO` and `NCCL_PROTO` into hints, which can neither fail a job nor change its bits.
//!
//! A value is entries separated by `;`. An entry is `[collective:][^]name,name,...`, where `^` means all but
//! these. One without a collective applies to all, and a later entry replaces an earlier one.

use std::fmt::Display;

use unisono::Collective;
use unisono::internal::{ALGORITHMS, Hint, Protocol, log};

use crate::environment;

pub fn from_environment() -> Vec<Hint> {
    let [algorithms, protocols] = ["NCCL_ALGO", "NCCL_PROTO"].map(|name| {
        let value = environment::text(name);
        value.inspect(|value| log::info!("{name}={value} is a hint; names that unisono lacks are skipped"))
    });
    parse(&algorithms.unwrap_or_default(), &protocols.unwrap_or_default())
}

fn parse(algorithms: &str, protocols: &str) -> Vec<Hint> {
    let hint = |&collective: &Collective| {
        let algorithms = select(algorithms, collective, ALGORITHMS.iter());
        let protocols = select(protocols, collective, Protocol::ALL.into_iter());
        (algorithms.is_some() || protocols.is_some()).then(|| Hint {
            collective,
            algorithms: algorithms.unwrap_or_default(),
            protocols: protocols.unwrap_or_else(|| Protocol::ALL.to_vec()),
        })
    };
    Collective::ALL.iter().filter_map(hint).collect()
}

/// Those of `choices` that `value` admits for the collective, unless that is none.
fn select<T: Display>(
    value: &str,
    collective: Collective,
    choices: impl Iterator<Item = T>,
) -> Option<Vec<T>> {
    let entries = value.split(';').filter(|entry| !entry.trim().is_empty());
    let mut lists = entries.filter_map(|entry| match entry.split_once(':') {
        Some((name, list)) => is_named(&collective, name).then_some(list),
        None => Some(entry),
    });
    let list = lists.next_back()?.trim();
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let admitted: Vec<T> =
        choices.filter(|choice| list.split(',').any(|name| is_named(choice, name)) != excludes).collect();
    (!admitted.is_empty()).then_some(admitted)
}

/// Compares letters and digits only, so that `AllReduce` names `all_reduce`.
fn is_named(thing: &impl Display, name: &str) -> bool {
    let plain = |text: &str| text.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "");
    plain(&thing.to_string()) == plain(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn protocols(value: &str, collective: Collective) -> Option<Vec<Protocol>> {
        select(value, collective, Protocol::ALL.into_iter())
    }

    #[test]
    fn lists_exclusions_and_prefixes() {
        use Protocol::*;
        let value = " ll, SIMPLE ; AllReduce : ^LL128,ll ;";
        assert_eq!(protocols(value, Collective::AllGather), Some(vec![LL, Simple]));
        assert_eq!(protocols(value, Collective::AllReduce), Some(vec![Simple]));
        assert_eq!(protocols("reduce:LL", Collective::AllReduce), None);
    }

    #[test]
    fn unknown_names_leave_the_choice_free() {
        let hints = parse("ring,pat;allreduce:nvlstree", "");
        assert!(hints.iter().all(|hint| hint.collective != Collective::AllReduce));
        let gather = hints.iter().find(|hint| hint.collective == Collective::AllGather).unwrap();
        assert_eq!((gather.algorithms[0].name, gather.protocols.len()), ("ring", 3));
        for nonsense in ["", ";;", ":", "^LL,LL128,Simple", "a:b:c", "\u{1f600}"] {
            assert_eq!(protocols(nonsense, Collective::AllReduce), None, "{nonsense}");
        }
    }
}
