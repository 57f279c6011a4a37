//! The part of libfabric's binary interface that the link uses, under the names that its headers give.
//!
//! A struct that the library allocates is declared only as far as it is used.
#![allow(non_camel_case_types, dead_code, reason = "they mirror C")]

use std::ffi::{c_char, c_int, c_void};

macro_rules! mirror {
    (
        $(const $constant:ident: $number:ty = $value:expr;)*
        ---
        $(struct $name:ident { $($($field:ident),+: $type:ty;)* })*
    ) => {
        $(pub const $constant: $number = $value;)*
        $(#[repr(C)] pub struct $name { $($(pub $field: $type,)+)* })*

        /// C expressions, each with the value that it has here.
        #[cfg(test)]
        fn facts() -> Vec<(String, i128)> {
            let mut facts = vec![$((stringify!($constant).to_owned(), $constant as i128)),*];
            $($($(
                let (name, field) = (stringify!($name), stringify!($field).trim_start_matches("r#"));
                facts.push((format!("offsetof(struct {name}, {field})"), std::mem::offset_of!($name, $field) as i128));
                facts.push((format!("sizeof(((struct {name}*)0)->{field})"), size_of::<$type>() as i128));
            )+)*)*
            facts
        }
    };
}

type Unused = *const c_void;
type Open<Parent, Attributes, Child> =
    unsafe extern "C" fn(*mut Parent, *mut Attributes, *mut *mut Child, *mut c_void) -> c_int;

mirror! {
    const FI_MSG: u64 = 1 << 1;
    const FI_RMA: u64 = 1 << 2;
    const FI_WRITE: u64 = 1 << 9;
    const FI_RECV: u64 = 1 << 10;
    const FI_SEND: u64 = 1 << 11;
    const FI_REMOTE_WRITE: u64 = 1 << 13;
    const FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    const FI_COMPLETION: u64 = 1 << 24;
    const FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    const FI_HMEM: u64 = 1 << 47;
    const FI_REMOTE_COMM: u64 = 1 << 52;

    const FI_CONTEXT2: u64 = 1 << 52;
    const FI_RX_CQ_DATA: u64 = 1 << 56;
    const FI_CONTEXT: u64 = 1 << 59;

    const FI_MR_LOCAL: c_int = 1 << 2;
    const FI_MR_VIRT_ADDR: c_int = 1 << 4;
    const FI_MR_ALLOCATED: c_int = 1 << 5;
    const FI_MR_PROV_KEY: c_int = 1 << 6;
    const FI_MR_ENDPOINT: c_int = 1 << 9;
    const FI_MR_HMEM: c_int = 1 << 10;

    const FI_ADDR_UNSPEC: u64 = u64::MAX;
    const FI_KEY_NOTAVAIL: u64 = u64::MAX;
    const FI_EP_RDM: c_int = 3;
    const FI_THREAD_DOMAIN: c_int = 3;
    const FI_RM_ENABLED: c_int = 2;
    const FI_CQ_FORMAT_DATA: c_int = 3;
    const FI_WAIT_NONE: c_int = 0;
    const FI_WAIT_FD: c_int = 3;
    const FI_GETWAIT: c_int = 5;
    const FI_ENABLE: c_int = 6;
    const FI_HMEM_SYSTEM: c_int = 0;
    const FI_HMEM_CUDA: c_int = 1;
    const FI_HMEM_ROCR: c_int = 2;
    const FI_OPT_ENDPOINT: c_int = 0;
    const FI_BUS_PCI: c_int = 1;
    const FI_EAGAIN: isize = libc::EAGAIN as isize;
    const FI_EAVAIL: isize = 259;
    ---
    struct fi_info {
        next: *mut fi_info;
        caps, mode: u64;
        addr_format: u32;
        src_addrlen, dest_addrlen: usize;
        src_addr, dest_addr, handle: Unused;
        tx_attr: *mut fi_tx_attr;
        rx_attr: *mut fi_rx_attr;
        ep_attr: *mut fi_ep_attr;
        domain_attr: *mut fi_domain_attr;
        fabric_attr: *mut fi_fabric_attr;
        nic: *const fid_nic;
    }
    struct fid_nic { fid: fid; device_attr: Unused; bus_attr: *const fi_bus_attr; link_attr: *const fi_link_attr; }
    struct fi_bus_attr { bus_type: c_int; attr: fi_pci_attr; }
    struct fi_pci_attr { domain_id: u16; bus_id, device_id, function_id: u8; }
    struct fi_link_attr { address: Unused; mtu, speed: usize; }
    struct fi_tx_attr { caps, mode, op_flags, msg_order, comp_order: u64; inject_size, size: usize; }
    struct fi_rx_attr { caps, mode, op_flags, msg_order, comp_order: u64; total_buffered_recv, size: usize; }
    struct fi_ep_attr { r#type: c_int; protocol, protocol_version: u32; max_msg_size: usize; }
    struct fi_domain_attr {
        domain: Unused;
        name: *const c_char;
        threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode: c_int;
        mr_key_size, cq_data_size: usize;
    }
    struct fi_fabric_attr { fabric: Unused; name, prov_name: *const c_char; }

    struct fid { fclass: usize; context: Unused; ops: *const fi_ops; }
    struct fi_ops {
        size: usize;
        close: unsafe extern "C" fn(*mut fid) -> c_int;
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int;
        control: unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int;
    }

    struct fid_fabric { fid: fid; ops: *const fi_ops_fabric; }
    struct fi_ops_fabric {
        size: usize;
        domain: Open<fid_fabric, fi_info, fid_domain>;
        passive_ep, eq_open, wait_open: Unused;
        trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int;
    }

    struct fid_domain { fid: fid; ops: *const fi_ops_domain; mr: *const fi_ops_mr; }
    struct fi_ops_domain {
        size: usize;
        av_open: Open<fid_domain, fi_av_attr, fid_av>;
        cq_open: Open<fid_domain, fi_cq_attr, fid_cq>;
        endpoint: Open<fid_domain, fi_info, fid_ep>;
    }

    struct fid_mr { fid: fid; mem_desc: *mut c_void; key: u64; }
    struct fi_ops_mr {
        size: usize;
        reg, regv: Unused;
        regattr: unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int;
    }
    struct fi_mr_attr {
        mr_iov: *const libc::iovec;
        iov_count: usize;
        access, offset, requested_key: u64;
        context: Unused;
        auth_key_size: usize;
        auth_key: Unused;
        iface: c_int;
        device: u64;
    }

    struct fid_av { fid: fid; ops: *const fi_ops_av; }
    struct fi_av_attr { r#type, rx_ctx_bits: c_int; count, ep_per_node: usize; name, map_addr: Unused; flags: u64; }
    struct fi_ops_av {
        size: usize;
        insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, *mut c_void) -> c_int;
    }

    struct fid_cq { fid: fid; ops: *const fi_ops_cq; }
    struct fi_cq_attr {
        size: usize;
        flags: u64;
        format, wait_obj, signaling_vector, wait_cond: c_int;
        wait_set: Unused;
    }
    struct fi_ops_cq {
        size: usize;
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_data_entry, usize) -> isize;
        readfrom: Unused;
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize;
    }
    struct fi_cq_data_entry { op_context: usize; flags: u64; len, buf: usize; data: u64; }
    struct fi_cq_err_entry {
        op_context: usize;
        flags: u64;
        len, buf: usize;
        data, tag: u64;
        olen: usize;
        err, prov_errno: c_int;
        err_data: Unused;
        err_data_size: usize;
    }

    struct fid_ep { fid: fid; ops: *const fi_ops_ep; cm: *const fi_ops_cm; msg: *const fi_ops_msg; rma: *const fi_ops_rma; }
    struct fi_ops_ep {
        size: usize;
        cancel, getopt: Unused;
        setopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *const c_void, usize) -> c_int;
    }
    struct fi_ops_cm {
        size: usize;
        setname: Unused;
        getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int;
    }
    struct fi_ops_msg {
        size: usize;
        recv: unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, *mut c_void, u64, *mut c_void) -> isize;
        recvv, recvmsg, send, sendv: Unused;
        sendmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg, u64) -> isize;
    }
    struct fi_msg {
        msg_iov: *const libc::iovec;
        desc: *mut *mut c_void;
        iov_count: usize;
        addr: u64;
        context: *mut c_void;
        data: u64;
    }
    struct fi_ops_rma {
        size: usize;
        read, readv, readmsg, write, writev: Unused;
        writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize;
    }
    struct fi_rma_iov { addr: u64; len: usize; key: u64; }
    struct fi_msg_rma {
        msg_iov: *const libc::iovec;
        desc: *mut *mut c_void;
        iov_count: usize;
        addr: u64;
        rma_iov: *const fi_rma_iov;
        rma_iov_count: usize;
        context: *mut c_void;
        data: u64;
    }
}

/// From version 1.18, whose headers the tests do not have.
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;

/// What the provider may keep in an operation's context: `fi_context2`.
pub type Context = [usize; 8];

/// A struct of ours, and zeros for the fields that later versions have added to it.
#[repr(C)]
pub struct Padded<T>(pub T, pub [u64; 8]);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_and_constants_are_those_of_the_headers() {
        if !unisono_testkit::debian(&["libfabric-dev", "pkgconf"]) {
            return;
        }
        let whole = [
            ("fi_av_attr", "==", size_of::<fi_av_attr>()),
            ("fi_cq_attr", "==", size_of::<fi_cq_attr>()),
            ("fi_cq_data_entry", "==", size_of::<fi_cq_data_entry>()),
            ("fi_msg", "==", size_of::<fi_msg>()),
            ("fi_msg_rma", "==", size_of::<fi_msg_rma>()),
            ("fi_rma_iov", "==", size_of::<fi_rma_iov>()),
            ("fi_context2", "==", size_of::<Context>()),
            ("fi_mr_attr", "<=", size_of::<Padded<fi_mr_attr>>()),
            ("fi_cq_err_entry", "<=", size_of::<Padded<fi_cq_err_entry>>()),
        ];
        let sizes =
            whole.map(|(name, relation, bytes)| (format!("sizeof(struct {name}) {relation} {bytes}"), 1));
        let headers = ["rdma/fi_cm.h", "rdma/fi_errno.h", "rdma/fi_rma.h"];
        unisono_testkit::assert_in_c("libfabric", &headers, facts().into_iter().chain(sizes));
    }
}
