//! Heaps whose PEs pretend to be on several machines, and so reach each other over a link.

use std::sync::Barrier;

use unisono::ErrorKind::{InvalidUsage, Remote};
use unisono::shmem::raw::{Meeting, Span, Team};
use unisono::shmem::{Backend, Heap, Options, Update};
use unisono::{Device, UniqueId};
use unisono_net::link::LinkKind;
use unisono_testkit::{Double, FabricDouble, rerun};

use crate::{assert_fails, calls, config, each_pe, kernels};

/// `layout` has a letter for each PE's machine.
fn options(layout: &str, pe: usize, link: LinkKind) -> Options {
    Options::new().config(config().host(&layout[pe..=pe]).link(link))
}

fn on_heaps(layout: &str, link: LinkKind, device: fn(usize) -> Device, body: impl Fn(Heap) + Sync) {
    let id = UniqueId::new().unwrap();
    each_pe(layout.len(), |pe| {
        body(Heap::join(&id, pe, layout.len(), device(pe), &options(layout, pe, link)).unwrap())
    });
}

fn on_hosts(layout: &str, body: impl Fn(Heap) + Sync) {
    on_heaps(layout, LinkKind::Tcp, |_| Device::Host, body);
}

fn all_calls(heap: Heap) {
    calls::all(&heap);
    if heap.device() != Device::Host {
        assert_eq!(heap.backend(), Some(Backend::Ro));
        kernels::all(&heap);
    }
    heap.world().barrier().unwrap();
}

#[test]
fn on_the_host() {
    for layout in ["ab", "abacb"] {
        on_hosts(layout, all_calls);
    }
}

#[test]
fn over_the_strict_fabric() {
    let Some(double) = FabricDouble::build() else { return };
    if rerun(|command| double.apply(command, "verbs", "")) {
        on_heaps("aba", LinkKind::Fabric, |_| Device::Host, all_calls);
    }
}

#[test]
fn on_simulated_gpus() {
    if !Double::new().rerun() {
        return;
    }
    // These cards would reach each other, were they in one machine.
    on_heaps("aab", LinkKind::Tcp, |pe| Device::Cuda(pe % 2), all_calls);
    let id = UniqueId::new().unwrap();
    each_pe(2, |pe| {
        let options = options("ab", pe, LinkKind::Tcp).backend(Backend::Ipc);
        assert_fails(Heap::join(&id, pe, 2, Device::Cuda(0), &options), InvalidUsage, &["several machines"]);
    });
}

#[test]
fn gpus_share_rings_among_their_far_peers() {
    let pes: usize = 14;
    if !Double::new().devices(pes.div_ceil(4)).rerun() {
        return;
    }
    let id = UniqueId::new().unwrap();
    each_pe(pes, |pe| {
        let options = Options::new().config(config().host((pe / 4).to_string()));
        let heap = Heap::join(&id, pe, pes, Device::Cuda(pe / 4), &options).unwrap();
        let (context, words) = (heap.context(), heap.allocate::<u64>(pes).unwrap());
        let peer = |distance: usize| (pe + distance) % pes;
        (0..pes).for_each(|at| context.put(words.at(at), &[peer(at) as u64 + 1], peer(at)).unwrap());
        heap.world().barrier().unwrap();
        assert_eq!(words.to_vec().unwrap(), vec![pe as u64 + 1; pes]);
        (0..pes)
            .for_each(|at| assert_eq!(context.fetch(words.at(0), peer(at)).unwrap(), peer(at) as u64 + 1));
        heap.world().barrier().unwrap();
    });
}

#[test]
fn a_target_that_makes_no_call_serves_many_threads_near_and_far() {
    const ROUNDS: u64 = 300;
    let served = Barrier::new(3);
    on_hosts("aab", |heap| {
        let (context, words) = (heap.context(), heap.allocate::<u64>(10_000).unwrap());
        if heap.pe() != 0 {
            each_pe(3, |_| {
                (0..ROUNDS).for_each(|_| _ = context.update(words.at(0), Update::Add(1), 0).unwrap())
            });
        }
        if heap.pe() == 2 {
            // More than may be on their way at once.
            (1..words.len()).for_each(|index| context.put(words.at(index), &[index as u64], 0).unwrap());
            context.quiet().unwrap();
        }
        served.wait();
        if heap.pe() == 0 {
            assert!(words.to_vec().unwrap().into_iter().eq([6 * ROUNDS].into_iter().chain(1..10_000)));
        }
    });
}

#[test]
fn a_target_that_has_left_is_named() {
    let left = Barrier::new(2);
    on_hosts("ab", |heap| {
        let word = heap.allocate::<u64>(1).unwrap();
        if heap.pe() == 1 {
            drop((word, heap));
            left.wait();
            return;
        }
        left.wait();
        assert_fails(heap.context().fetch(word.at(0), 1), Remote, &["rank 1", "left"]);
    });
}

#[test]
fn pointers_and_the_shared_team_agree() {
    let [by_twos, first, second] =
        [(1, 2, 2), (0, 2, 3), (5, 1, 1)].map(|(start, stride, size)| Span { start, stride, size });
    let (id, layout, expected) =
        (UniqueId::new().unwrap(), "ababaa", [first, by_twos, first, by_twos, first, second]);
    each_pe(6, |own| {
        let meeting = Meeting::join((id, own, 6), &options(layout, own, LinkKind::Tcp)).unwrap();
        let pe = meeting.make_heap(Device::Host, &[]).unwrap();
        let [world, shared, node] = Team::predefined(&pe).unwrap();
        assert_eq!([shared.span(), node.span()], [expected[own]; 2]);
        let block = pe.allocate(8, 1, true).unwrap().unwrap();
        assert!((0..6).all(|peer| (pe.pointer(block, peer) != 0) == (expected[peer] == expected[own])));
        shared.barrier().and_then(|()| world.barrier()).unwrap();
    });
}
