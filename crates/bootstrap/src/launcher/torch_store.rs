//! Passes the id through torchrun's TCPStore.
//!
//! The store outlives restarts, and machines count those differently, so a fixed key could hold a dead job's id.
//! Instead each rank draws a ticket that has never been drawn, and rank 0 answers tickets until all have their id.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use crate::UniqueId;

const MAGIC: u32 = 0x3c85_f7ce;
const TICKETS: &str = "/unisono/tickets";
const NAP: Duration = Duration::from_millis(5);
/// The store takes anyone's writes, so neither a length nor a count from it is trusted.
const LONGEST_VALUE: u64 = 1024;
const MOST_OPEN_TICKETS: i64 = 1 << 16;

#[derive(Clone, Copy)]
enum Query {
    Validate = 0,
    Set = 1,
    Get = 3,
    Add = 4,
    Wait = 6,
    Delete = 8,
}

/// Gives the id as text. Rank 0 brings it.
pub fn pass(host: &str, port: u16, own: Option<UniqueId>, ranks: usize) -> io::Result<String> {
    let mut store = Store(TcpStream::connect((host, port))?);
    store.0.set_nodelay(true)?;
    store.ask(Query::Validate, &[&MAGIC.to_ne_bytes()])?;
    let answer = |ticket: i64| format!("/unisono/id/{ticket}");
    let receipts = |id: &str| format!("/unisono/receipts/{}", blake3::hash(id.as_bytes()));
    let Some(id) = own.map(|id| id.to_string()) else {
        let ticket = store.add(TICKETS, 1)?;
        let id = store.get(&answer(ticket))?;
        return store.add(&receipts(&id), 1).map(|_| id);
    };
    let first = (store.add(TICKETS, 0)? - MOST_OPEN_TICKETS).max(0);
    let mut answered = first;
    while store.add(&receipts(&id), 0)? + 1 < ranks as i64 {
        let drawn = store.add(TICKETS, 0)?.min(first + 2 * MOST_OPEN_TICKETS);
        (answered + 1..=drawn).try_for_each(|ticket| store.set(&answer(ticket), &id))?;
        answered = drawn;
        sleep(NAP);
    }
    (first + 1..=answered).try_for_each(|ticket| store.delete(&answer(ticket))).map(|()| id)
}

struct Store(TcpStream);

impl Store {
    fn ask(&mut self, query: Query, fields: &[&[u8]]) -> io::Result<()> {
        self.0.write_all(&[&[query as u8][..], &fields.concat()].concat())
    }

    fn read<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn add(&mut self, key: &str, amount: i64) -> io::Result<i64> {
        self.ask(Query::Add, &[&counted(key), &amount.to_ne_bytes()])?;
        Ok(i64::from_ne_bytes(self.read()?).clamp(0, i64::MAX / 2))
    }

    fn set(&mut self, key: &str, value: &str) -> io::Result<()> {
        self.ask(Query::Set, &[&counted(key), &counted(value)])
    }

    fn delete(&mut self, key: &str) -> io::Result<()> {
        self.ask(Query::Delete, &[&counted(key)])?;
        self.read::<8>().map(drop)
    }

    /// Waits until the key has been set.
    fn get(&mut self, key: &str) -> io::Result<String> {
        self.ask(Query::Wait, &[&1u64.to_ne_bytes(), &counted(key)])?;
        self.read::<1>()?;
        self.ask(Query::Get, &[&counted(key)])?;
        let mut value = vec![0; u64::from_ne_bytes(self.read()?).min(LONGEST_VALUE) as usize];
        self.0.read_exact(&mut value)?;
        Ok(String::from_utf8_lossy(&value).into_owned())
    }
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}
