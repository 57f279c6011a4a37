//! Splits six threads into the rows of a grid, passes a value round each row, and sums the rows.

use unisono::{Collectives, Communicator, Device, InPlace, Op, Result};

const ROWS: usize = 2;
const COLUMNS: usize = 3;

fn main() -> Result<()> {
    let world = Communicator::all(&[Device::Host; ROWS * COLUMNS])?;
    let threads: Vec<_> = world.into_iter().map(|rank| std::thread::spawn(move || work(&rank))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("no rank panics"))
}

fn work(world: &Communicator) -> Result<()> {
    let row_number = world.rank() / COLUMNS;
    let row = world.split(Some(row_number as u32), 0)?.expect("this rank gave a colour");
    let (right, left) = ((row.rank() + 1) % COLUMNS, (row.rank() + COLUMNS - 1) % COLUMNS);

    // Every rank sends before it receives, which is safe in a group.
    let (mine, mut from_left) = ([world.rank() as u32], [0u32]);
    row.group(|group| {
        group.send(&mine, right)?;
        group.receive(&mut from_left, left)
    })?;
    assert_eq!(from_left, [(row_number * COLUMNS + left) as u32]);

    let mut sum = from_left;
    row.reduce(InPlace, &mut sum, Op::Sum, 0)?;
    if row.rank() == 0 {
        println!("the ranks of row {row_number} add up to {}", sum[0]);
    }
    Ok(())
}
