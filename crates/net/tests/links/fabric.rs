//! The link over libfabric: on the strict double, and on the real library's tcp provider.

use std::collections::VecDeque;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use unisono_bootstrap::{ErrorKind, Session};
use unisono_net::link::{Event, LinkKind, MESSAGE_BYTES, Memory, Write};
use unisono_testkit::{FabricDouble, debian, rerun, rerun_output, run};

use crate::common::{DEADLINE, assert_error};
use crate::link::{KIND_VARIABLE, pattern};
use crate::{on_threads, request};

const LAYOUT: &str = "aba";
/// Several times the window in which operations are put back in order.
const CALLS: usize = 700;
const SHARE_BYTES: usize = 8 << 20;

fn on_fabric<T: Send>(body: impl Fn(Arc<Session>) -> T + Sync) -> Vec<T> {
    on_threads(LAYOUT.len(), |id, rank| {
        let mut join = request(id, rank, LAYOUT);
        join.network.link = LinkKind::Fabric;
        body(Arc::new(Session::join(join).unwrap()))
    })
}

/// One of the calls that a rank makes to each other: a message, or a write of these bytes of its share.
struct Call {
    start: usize,
    head: usize,
    end: usize,
    is_message: bool,
    is_registered: bool,
}

fn calls(sender: usize) -> Vec<Call> {
    let (mut dice, mut end) = (fastrand::Rng::with_seed(sender as u64), 0);
    let mut draw = || {
        let (start, is_message, head) = (end, dice.u8(..4) == 0, [0, 0, 5, 64][dice.usize(..4)]);
        let longest = if dice.u8(..20) == 0 { 200_000 } else { [0, 9, 5000][dice.usize(..3)] };
        end += (head + dice.usize(..=longest)).min(if is_message { MESSAGE_BYTES } else { usize::MAX });
        Call { start, head, end, is_message, is_registered: dice.bool() }
    };
    (0..CALLS).map(|_| draw()).collect()
}

/// Every rank makes all its calls at once. Data is checked at its event, and a source is spoilt as soon as it is free.
fn storm(session: Arc<Session>) {
    let (rank, ranks) = (session.rank(), session.ranks());
    let (truths, calls): (Vec<_>, Vec<_>) =
        (0..ranks).map(|rank| (pattern(rank, SHARE_BYTES), calls(rank))).unzip();
    let (mut inbox, mut sources) = (vec![0u8; ranks * SHARE_BYTES], truths[rank].repeat(ranks));
    let mut link = unisono_net::open_link(&session, "a storm").unwrap();
    // The double takes the host's memory for a GPU's, and makes a GPU's demands of it.
    let is_simulated = std::env::var_os("SIMULATED_FABRIC").is_some();
    let memory = if is_simulated { Memory::Cuda(0) } else { Memory::Host };
    assert!(link.serves(memory));
    // SAFETY: both outlive the link.
    let [target, source] = [&mut inbox, &mut sources]
        .map(|bytes| unsafe { link.register(bytes.as_mut_ptr(), bytes.len(), memory) }.unwrap());
    let targets = session.all_gather("regions", &target).unwrap();
    let mut unsent = vec![VecDeque::new(); ranks];
    let mut loose = sources.clone();
    for (index, call) in calls[rank].iter().enumerate() {
        for peer in (0..ranks).filter(|&peer| peer != rank) {
            if call.is_message {
                link.send(peer, &truths[rank][call.start..call.end]).unwrap();
                continue;
            }
            let whole = if call.is_registered { &mut sources } else { &mut loose };
            let from = whole.as_mut_ptr().wrapping_add(peer * SHARE_BYTES + call.start + call.head);
            let write = Write {
                head: &truths[rank][call.start..][..call.head],
                source: from,
                bytes: call.end - call.start - call.head,
                registered: call.is_registered.then_some(source),
                target: targets[peer],
                offset: (rank * SHARE_BYTES + call.start) as u64,
                word: index as u16,
            };
            unsent[peer].push_back((write.word, from, write.bytes));
            // SAFETY: the source is left alone until it has been sent.
            unsafe { link.write(peer, &write) }.unwrap();
        }
    }
    let (mut heard, began) = (vec![0; ranks], Instant::now());
    while heard.iter().sum::<usize>() < (ranks - 1) * CALLS || unsent.iter().any(|writes| !writes.is_empty())
    {
        assert!(began.elapsed() < DEADLINE, "rank {rank} has heard {heard:?}");
        session.abort_flag().check().unwrap();
        let mut check = |event: Event<'_>| {
            let (peer, found) = match event {
                Event::Sent { peer, word } => {
                    let (oldest, from, bytes) = unsent[peer].pop_front().unwrap();
                    assert_eq!(word, oldest);
                    // SAFETY: the source is ours again.
                    return unsafe { from.write_bytes(0xee, bytes) };
                }
                Event::Message { peer, bytes } => (peer, bytes),
                Event::Written { peer, word } => {
                    let call = &calls[peer][heard[peer]];
                    assert_eq!((usize::from(word), call.is_message), (heard[peer], false));
                    (peer, &inbox[peer * SHARE_BYTES..][call.start..call.end])
                }
            };
            let Call { start, end, .. } = calls[peer][heard[peer]];
            assert!(*found == truths[peer][start..end], "wrong data in call {} of rank {peer}", heard[peer]);
            heard[peer] += 1;
        };
        if !link.poll(None, &mut check).unwrap() {
            link.sleep(None, Duration::from_millis(1)).unwrap();
        }
    }
}

/// Runs the tests of every link on the fabric. A write outside a region is the provider's to refuse.
fn conform(prepare: impl FnOnce(&mut Command)) {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    prepare(tests.args(["link::", "--skip", "outside"]).env(KIND_VARIABLE, "fabric"));
    assert!(!run(&mut tests).contains(" 0 passed"));
}

#[test]
fn it_obeys_the_strict_double() {
    let Some(double) = FabricDouble::build() else { return };
    for provider in ["verbs", "cxi"] {
        let Some(output) = rerun_output(|command| double.apply(command, provider, "")) else {
            return drop(on_fabric(storm));
        };
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{provider}: {said}");
        let counts = said.split("libfabric double:").last().unwrap().split_whitespace().flat_map(str::parse);
        assert_eq!(counts.filter(|&count: &u64| count > 500).count(), 2, "too little was tried: {said}");
        conform(|command| double.apply(command, provider, ""));
    }
}

#[test]
fn planted_faults_are_caught() {
    let Some(double) = FabricDouble::build() else { return };
    for (provider, plant, words) in [
        ("verbs", "FI_MR_LOCAL", "needs its descriptor"),
        ("verbs", "FI_MR_VIRT_ADDR", "misses its region"),
        ("verbs", "max_msg_size", "broken rule: max_msg_size"),
        ("verbs", "early", "wrong data"),
        ("cxi", "FI_MR_ENDPOINT", "is not enabled"),
        ("cxi", "FI_MR_HMEM", "needs its descriptor"),
        ("cxi", "mr_key_size", "a key must fit"),
    ] {
        let Some(output) = rerun_output(|command| double.apply(command, provider, plant)) else {
            return drop(on_fabric(storm));
        };
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(words), "{plant}: {said}");
    }
}

#[test]
fn it_runs_on_the_real_library() {
    let tcp = |command: &mut Command| _ = command.env("FI_PROVIDER", "tcp").env("FI_TCP_IFACE", "lo");
    if !debian(&["libfabric1"]) {
    } else if rerun(tcp) {
        on_fabric(storm);
    } else {
        conform(tcp);
    }
}

#[test]
fn a_fabric_that_is_asked_for_and_missing_is_an_error() {
    if rerun(|command| _ = command.env("FI_PROVIDER", "none-such")) {
        for error in on_fabric(|session| unisono_net::open_link(&session, "none").err().unwrap()) {
            assert_error(&error, error.kind(), error.rank(), &["UNISONO_LINK", "libfabric"]);
            assert!(matches!(error.kind(), ErrorKind::System | ErrorKind::Remote));
        }
    }
}
