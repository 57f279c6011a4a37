//! Jobs that meet at the address in `NCCL_COMM_ID`.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use crate::built::library;

/// Joins as one of two ranks, and prints the error if there is one.
const RANK: &str = "
import ctypes, sys
class Id(ctypes.Structure): _fields_ = [('bytes', ctypes.c_ubyte * 128)]
nccl, identity, comm = ctypes.CDLL(sys.argv[1]), Id(), ctypes.c_void_p()
nccl.ncclGetLastError.restype = ctypes.c_char_p
class Encryption(ctypes.Structure):
    _fields_ = [('size', ctypes.c_size_t), ('header', ctypes.c_uint * 2), ('mode', ctypes.c_int), ('psk', ctypes.c_char_p)]
encrypt = lambda mode, key: nccl.ncclSetEncryption(ctypes.byref(Encryption(32, (0xcafebeef, 23203), mode, key)))
assert [encrypt(1, b'k' * 31), encrypt(1, None), encrypt(2, b'k' * 32), encrypt(1, b'k' * 32)] == [4, 4, 4, 0]
assert nccl.ncclSetEncryption(None) == 0
assert not sys.argv[3] or encrypt(1, sys.argv[3].encode() * 32) == 0
print(flush=True)
sys.stdin.read()
assert nccl.ncclGetUniqueId(ctypes.byref(identity)) == 0
if nccl.ncclCommInitRank(ctypes.byref(comm), 2, identity, int(sys.argv[2])):
    print(nccl.ncclGetLastError(None).decode())
else:
    assert nccl.ncclCommDestroy(comm) == 0
";

/// Starts each rank on its pretended machine and with the letter of its own key, if any, all at once, and gives what they have printed.
fn join(ranks: &[(&str, &str, &str)], secret: &str) -> Vec<String> {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let start = |&(rank, host, key): &(&str, &str, &str)| {
        let mut python = Command::new("python3");
        python
            .args(["-c", RANK])
            .arg(library())
            .args([rank, key])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        python.env("CUDA_VISIBLE_DEVICES", "").env("HIP_VISIBLE_DEVICES", "-1").env("UNISONO_TIMEOUT", "2m");
        python.env("NCCL_COMM_ID", &address).env("UNISONO_HOST_ID", host).env("UNISONO_SECRET", secret);
        let mut child = python.spawn().unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        child
    };
    let mut children: Vec<_> = ranks.iter().map(start).collect();
    children.iter_mut().for_each(|child| child.stdin = None);
    let ends = children.into_iter().map(|child| child.wait_with_output().unwrap());
    ends.inspect(|end| assert!(end.status.success()))
        .map(|end| String::from_utf8(end.stdout).unwrap())
        .collect()
}

#[test]
fn other_machines_need_a_secret() {
    let ranks = [("0", "a", ""), ("1", "b", "")];
    assert_eq!(join(&ranks, "sesame"), ["", ""]);
    let errors = join(&ranks, "");
    assert!(errors.iter().all(|error| error.contains("without UNISONO_SECRET")), "{errors:?}");
}

#[test]
fn a_key_from_the_program_does_as_well() {
    assert_eq!(join(&[("0", "a", "x"), ("1", "b", "x")], ""), ["", ""]);
}

#[test]
fn two_jobs_at_one_address_fail() {
    let errors = join(&[("0", "", ""), ("1", "", ""), ("1", "", ""), ("0", "", "")], "");
    assert!(errors.iter().all(|error| error.contains("nothing tells their jobs apart")), "{errors:?}");
}
