//! Settings, hints and tuning files decide which plan runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::ptr::without_provenance_mut;

use unisono::ErrorKind::{InvalidArgument, InvalidUsage};
use unisono::internal::{self, Hint, Identity, Placement, Protocol, Rule, Tuning};
use unisono::raw::{self, Call, PlanName};
use unisono::{
    Buffer, Collective, Collectives, Communicator, DType, Device, ErrorKind, InPlace, Op, Result, Stream,
    UniqueId,
};
use unisono_testkit::Double;

use crate::processes::{assert_succeeded, join, launch};
use crate::{assert_fails, config, on_devices, on_host};

/// Never the cost model's choice for a small message.
const SLOW_PLAN: &str = "ring/simple/push";

fn plan_for(communicator: &Communicator, dtype: DType) -> Result<PlanName> {
    let at = without_provenance_mut(4096);
    raw::plan_of(communicator, &Call::collective(Collective::AllReduce, at, at, 16, dtype))
}

fn tuning(placement: Placement) -> Tuning {
    let variant = SLOW_PLAN.parse().unwrap();
    let rule =
        |reachable, up_to_bytes| Rule { collective: Collective::AllReduce, reachable, up_to_bytes, variant };
    let identity = Identity { device: internal::device_name(Device::Host).unwrap(), ranks: 3, placement };
    Tuning { identity, rules: vec![rule(true, 4096), rule(false, u64::MAX)] }
}

/// A clean file, and its text.
fn saved(directory: &Path) -> (PathBuf, String) {
    let path = directory.join("clean.toml");
    tuning(Placement::Processes).save(&path).unwrap();
    (path.clone(), fs::read_to_string(path).unwrap())
}

/// Packets take their slots from a ring, and a call may wrap around onto what earlier ones have left there.
#[test]
fn a_gpu_never_takes_an_earlier_calls_packets() {
    const COUNT: usize = 100_003;
    if !Double::new().rerun() {
        return;
    }
    on_devices(&[Device::Cuda(0), Device::Cuda(1)], |world| {
        let (device, rank) = (world.device(), world.rank());
        let (stream, output) = (Stream::new(device)?, Buffer::from_slice(device, &[0u32; COUNT])?);
        let inputs =
            (0..24).map(|call| Buffer::from_slice(device, &vec![call; COUNT])).collect::<Result<Vec<_>>>()?;
        for (input, call) in inputs.iter().zip(0..) {
            // The other rank then looks before anything has come.
            std::thread::sleep(std::time::Duration::from_millis(100 * rank as u64));
            let (from, to) = (input.address() as *const u8, output.address() as *mut u8);
            let sum = Call::collective(Collective::AllReduce, from, to, COUNT, DType::U32);
            // SAFETY: the buffers outlive the wait for the stream.
            unsafe { raw::submit(&world, &[sum.plan("one-shot/ll/push".parse()?)], &[stream.raw()]) }?;
            stream.synchronize()?;
            assert!(output.to_vec()?.iter().all(|&sum| sum == 2 * call), "call {call}");
        }
        Ok(())
    });
}

#[test]
fn a_named_algorithm_and_protocol_are_used() {
    if unisono_testkit::rerun(|command| {
        _ = command.env("UNISONO_ALGO", " Ring ").env("UNISONO_PROTO", "SIMPLE")
    }) {
        for plan in on_host(3, |communicator| plan_for(&communicator, DType::F32)) {
            assert_eq!((plan.algorithm(), plan.protocol(), plan.is_canonical()), ("ring", "simple", false));
        }
    }
}

#[test]
fn the_hints_of_rank_0_are_used_on_all() {
    let id = UniqueId::new().unwrap();
    std::thread::scope(|scope| {
        for (rank, protocol) in [Protocol::Simple, Protocol::LL128].into_iter().enumerate() {
            let hint =
                Hint { collective: Collective::AllReduce, algorithms: vec![], protocols: vec![protocol] };
            scope.spawn(move || {
                let communicator =
                    Communicator::join_with(&id, rank, 2, Device::Host, &config().hints(vec![hint]));
                assert_eq!(plan_for(&communicator.unwrap(), DType::F32).unwrap().protocol(), "simple");
            });
        }
    });
}

#[test]
fn the_default_file_steers_selection_and_keeps_the_bits() -> Result<()> {
    let home = tempfile::tempdir().unwrap();
    if !unisono_testkit::rerun(|command| _ = command.env("XDG_CONFIG_HOME", home.path())) {
        return Ok(());
    }
    let plans = |ranks, dtype| on_host(ranks, |communicator| plan_for(&communicator, dtype))[0].to_string();
    assert_ne!(plans(3, DType::I32), SLOW_PLAN);
    let tuning = tuning(Placement::Threads);
    let path = tuning.identity.default_path().unwrap();
    tuning.save(&path)?;
    assert_eq!(plans(3, DType::I32), SLOW_PLAN);
    assert_ne!(plans(3, DType::F32), SLOW_PLAN);
    assert_ne!(plans(2, DType::I32), SLOW_PLAN);

    Tuning { identity: Identity { device: "Abacus".into(), ..tuning.identity }, ..tuning }.save(&path)?;
    let error = assert_fails(Communicator::all(&[Device::Host; 3]), InvalidUsage, "for another machine");
    assert!(error.to_string().contains(path.to_str().unwrap()));
    Communicator::all_with(&[Device::Host; 3], &config().untuned()).map(drop)
}

#[test]
fn a_stored_plan_that_gpus_cannot_run_is_passed_over() -> Result<()> {
    let home = tempfile::tempdir().unwrap();
    if !unisono_testkit::rerun(|command| {
        Double::new().apply(command);
        command.env("XDG_CONFIG_HOME", home.path()).env_remove("UNISONO_TUNING");
    }) {
        return Ok(());
    }
    let device = Device::Cuda(0);
    let identity = Identity { device: internal::device_name(device)?, ..tuning(Placement::Threads).identity };
    for (stored, runs) in [(SLOW_PLAN, true), ("two-shot/ll/push", true), ("ring/ll/push", false)] {
        let mut tuning = Tuning { identity: identity.clone(), ..tuning(Placement::Threads) };
        tuning.rules.iter_mut().for_each(|rule| rule.variant = stored.parse().unwrap());
        tuning.save(&identity.default_path().unwrap())?;
        on_devices(&[device; 3], |communicator| {
            let (stream, mut values) = (Stream::new(device)?, Buffer::from_slice(device, &[1i32; 16])?);
            let at = values.address() as *mut u8;
            let plan = raw::plan_of(
                &communicator,
                &Call::collective(Collective::AllReduce, at, at, 16, DType::I32),
            )?;
            assert_eq!(plan.to_string() == stored, runs, "{stored}");
            communicator.on(&stream).all_reduce(InPlace, &mut values, Op::Sum)?;
            stream.synchronize()?;
            assert_eq!(values.to_vec()?, [3; 16]);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn ranks_compare_what_their_files_say_and_not_how() {
    let directory = tempfile::tempdir().unwrap();
    let (clean, text) = saved(directory.path());
    let edited = directory.path().join("edited.toml");
    let text = text.replace("all-reduce", " ALL_Reduce").replace(SLOW_PLAN, "Ring/Simple/PUSH");
    let text = text.replace("processes", "Processes").replace('\n', "\r\n\r\n");
    fs::write(&edited, format!("\u{feff}# edited\r\n{text}")).unwrap();
    match launch(3, |rank, command| {
        _ = command.env("UNISONO_TUNING", if rank == 1 { &edited } else { &clean })
    }) {
        Some(ends) => assert_succeeded(&ends),
        None => assert_eq!(plan_for(&join().unwrap(), DType::I32).unwrap().to_string(), SLOW_PLAN),
    }
}

#[test]
fn ranks_whose_files_differ_fail() {
    let directory = tempfile::tempdir().unwrap();
    let (clean, _) = saved(directory.path());
    match launch(3, |rank, command| {
        _ = command.env("UNISONO_TUNING", if rank == 2 { "OFF".as_ref() } else { &*clean })
    }) {
        Some(ends) => assert_succeeded(&ends),
        None => assert_eq!(assert_fails(join(), InvalidUsage, "clean.toml").rank(), Some(2)),
    }
}

#[test]
fn a_bad_file_is_named_with_the_cause() {
    let directory = tempfile::tempdir().unwrap();
    let (path, text) = saved(directory.path());
    for (contents, cause) in [
        (String::new(), "damaged"),
        (text[..text.len() - 5].to_owned(), "damaged at line"),
        (text.replace(SLOW_PLAN, "warp"), "\"warp\" is no plan"),
        (text.replace("up_to_bytes", "up_to"), "unknown field `up_to`"),
        ("version = 2\nlayout = 'new'".to_owned(), "newer"),
        ("#".repeat(2 << 20), "larger than"),
    ] {
        fs::write(&path, contents).unwrap();
        assert!(assert_fails(Tuning::load(&path), InvalidArgument, cause).to_string().contains("clean.toml"));
    }
    assert_fails(Tuning::load(&directory.path().join("absent.toml")), ErrorKind::System, "absent.toml");
}
