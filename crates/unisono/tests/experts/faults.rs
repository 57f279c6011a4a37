//! Bad input is refused, and whatever only shows later is an error that names its rank.

use std::time::Duration;

use unisono::ErrorKind::{InvalidArgument, InvalidUsage, Remote, Timeout};
use unisono::experts::{Choices, Experts, Grouping, Routing, Scaling, Shape};
use unisono::{Buffer, Communicator, Device, F8E4M3, Result, Stream, bf16};
use unisono_testkit::Double;

use crate::{Meeting, assert_fails, config, on_gpus, on_host, on_ranks, on_ranks_with};

const SHAPE: Shape =
    Shape { experts: 6, top_k: 2, hidden: 128, most_tokens: 2, grouping: Grouping::ByExpert };

/// Two tokens of ones, and all that their calls need.
struct Layer {
    experts: Experts,
    routing: Routing,
    tokens: Buffer<bf16>,
    choices: Buffer<i64>,
    weights: Buffer<f32>,
    rows: Buffer<bf16>,
}

impl Layer {
    fn new(communicator: &Communicator, shape: Shape, choices: [i64; 4]) -> Self {
        let (experts, device) = (Experts::new(communicator, shape).unwrap(), communicator.device());
        Self {
            routing: experts.routing().unwrap(),
            tokens: Buffer::from_slice(device, &[bf16::ONE; 256]).unwrap(),
            choices: Buffer::from_slice(device, &choices).unwrap(),
            weights: Buffer::from_slice(device, &[1.0; 4]).unwrap(),
            rows: Buffer::zeroed(device, experts.bins() * experts.capacity() * 128).unwrap(),
            experts,
        }
    }

    fn dispatch(&mut self, stream: &Stream) -> Result<()> {
        let choices = Choices::new(&self.choices, &self.weights);
        let queued =
            self.experts.dispatch(&self.tokens, choices, &mut self.rows, &mut self.routing)?.run(stream);
        stream.synchronize().and(queued)
    }

    fn combine(&mut self, stream: &Stream) -> Result<()> {
        let choices = Choices::new(&self.choices, &self.weights);
        let queued = self.experts.combine(&self.rows, choices, &self.routing, &mut self.tokens)?.run(stream);
        stream.synchronize().and(queued)
    }
}

#[test]
fn a_bad_argument_is_named_and_changes_nothing() {
    on_ranks("aa", on_host, |communicator, stream| {
        for (shape, words) in [
            (Shape { experts: 7, ..SHAPE }, "7 experts"),
            (Shape { top_k: 17, ..SHAPE }, "top-k is 17"),
            (Shape { top_k: 0, grouping: Grouping::ByRank, ..SHAPE }, "top-k is 0"),
            (Shape { hidden: 192, ..SHAPE }, "hidden size is 192"),
            (Shape { most_tokens: usize::MAX, ..SHAPE }, "tokens"),
        ] {
            assert_fails(Experts::new(&communicator, shape), InvalidArgument, &[words]);
        }
        let mut layer = Layer::new(&communicator, SHAPE, [0, 5, -1, 2]);
        let mut foreign = Layer::new(&communicator, Shape { grouping: Grouping::ByRank, ..SHAPE }, [0; 4]);
        assert_fails(layer.combine(&stream), InvalidArgument, &["not been written"]);
        let Layer { experts, routing, tokens, choices, weights, rows } = &mut layer;
        let (choices, refused) = (Choices::new(&*choices, &*weights), |outcome, words: &str| {
            assert_fails::<()>(outcome, InvalidArgument, &[words]);
        });
        refused(experts.dispatch(&[bf16::ONE; 200], choices, &mut *rows, routing).map(drop), "the tokens");
        refused(experts.dispatch(&[bf16::ONE; 128], choices, &mut *rows, routing).map(drop), "the weights");
        refused(experts.dispatch(&*tokens, choices, &mut [bf16::ONE; 128], routing).map(drop), "the rows");
        refused(
            experts.dispatch(&*tokens, choices, &mut *rows, &mut foreign.routing).map(drop),
            "other experts",
        );
        let three =
            experts.dispatch(&[bf16::ONE; 384], Choices::new(&[0; 6], &[0.0; 6]), &mut *rows, routing);
        refused(three.unwrap().run(&stream), &format!("rank {} has 3 tokens", communicator.rank()));
        let fp8 = (&mut vec![F8E4M3::default(); rows.len()], &mut [0u32; 0]);
        refused(
            experts
                .dispatch_fp8(&*tokens, choices, fp8, Scaling::Exponent, routing)
                .and_then(|it| it.run(&stream)),
            "512",
        );
        let by_rank = foreign.experts.dispatch(&*tokens, choices, &mut foreign.rows, &mut foreign.routing);
        refused(by_rank.unwrap().send(&stream).map(drop), "cannot be received later");

        layer.dispatch(&stream).and_then(|()| layer.combine(&stream)).unwrap();
        assert_eq!(
            layer.tokens.to_vec().unwrap(),
            [[2.0; 128], [1.0; 128]].concat().into_iter().map(bf16::from_f32).collect::<Vec<_>>()
        );
        let odd = Shape { hidden: 128 << communicator.rank(), ..SHAPE };
        assert_fails(Experts::new(&communicator, odd), InvalidUsage, &["disagree", "rank 1", "256"]);
    });
}

fn late_faults(machines: &str, device: fn(usize) -> Device) {
    let (last, meeting) = (machines.len() - 1, Meeting::new(machines.len()));
    let named = format!("rank {last}");
    let fails = |outcome: Result<()>, words: &[&str]| {
        let error = outcome.unwrap_err();
        assert!(words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
        meeting.wait();
        error
    };

    for (grouping, wrong) in [(Grouping::ByExpert, 6), (Grouping::ByRank, -2)] {
        on_ranks(machines, device, |communicator, stream| {
            let choices = [0, 1, 2, if communicator.rank() == last { wrong } else { 3 }];
            let mut layer = Layer::new(&communicator, Shape { grouping, ..SHAPE }, choices);
            meeting.wait();
            let error = fails(layer.dispatch(&stream), &["token 1", &named, &format!("expert {wrong}")]);
            assert_eq!(error.rank(), Some(last));
            let is_nan = layer.rows.to_vec().unwrap().iter().all(|value| value.is_nan());
            // The rank that has the wrong choice may hear of it before its dispatch is queued.
            assert!(is_nan || stream.device() == Device::Host || communicator.rank() == last);
            assert!(layer.routing.counts().to_vec().unwrap().iter().all(|&count| count == 0));
        });
    }
    on_ranks(machines, device, |communicator, stream| {
        let mut layer = Layer::new(&communicator, SHAPE, [0, 1, 2, 3]);
        meeting.wait();
        layer.dispatch(&stream).unwrap();
        let outcome =
            if communicator.rank() == last { layer.dispatch(&stream) } else { layer.combine(&stream) };
        fails(outcome, &["disagree", &named, "a dispatch", "a combine"]);
    });
    on_ranks(machines, device, |communicator, stream| {
        let mut layer = Layer::new(&communicator, SHAPE, [0, 1, 2, 3]);
        let mut earlier = layer.experts.routing().unwrap();
        meeting.wait();
        layer.dispatch(&stream).unwrap();
        std::mem::swap(&mut layer.routing, &mut earlier);
        layer.dispatch(&stream).unwrap();
        if communicator.rank() == last {
            std::mem::swap(&mut layer.routing, &mut earlier);
        }
        fails(layer.combine(&stream), &["different dispatches", &named]);
    });
    on_ranks(machines, device, |communicator, stream| {
        let mut layer = Some(Layer::new(&communicator, SHAPE, [0, 1, 2, 3]));
        layer.take_if(|_| communicator.rank() == last);
        meeting.wait();
        if let Some(layer) = &mut layer {
            let error = assert_fails(layer.dispatch(&stream), Remote, &[&named]);
            assert_eq!(error.rank(), Some(last), "{error}");
        }
        meeting.wait();
    });
}

#[test]
fn on_the_host() {
    late_faults("aaa", on_host);
    late_faults("ab", on_host);
}

#[test]
fn on_simulated_gpus() {
    if Double::new().rerun() {
        late_faults("aa", on_gpus);
    }
}

#[test]
fn a_late_rank_is_blamed_at_the_timeout() {
    if !Double::new().rerun() {
        return;
    }
    for device in [on_host, on_gpus] {
        // Loading the kernels must not count against the short timeout.
        on_ranks("aa", device, |communicator, _| drop(Layer::new(&communicator, SHAPE, [0; 4])));
        let meeting = Meeting::new(2);
        on_ranks_with(
            "aa",
            device,
            |_| config().timeout(Duration::from_secs(3)),
            |communicator, stream| {
                let mut layer = Layer::new(&communicator, SHAPE, [0; 4]);
                meeting.wait();
                if communicator.rank() == 0 {
                    assert_eq!(
                        assert_fails(layer.dispatch(&stream), Timeout, &["rank 1", "a dispatch"]).rank(),
                        Some(1)
                    );
                }
                meeting.wait();
            },
        );
    }
}
