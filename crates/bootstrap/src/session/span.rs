//! What a session does only because it spans machines: calls its neighbours, carries control calls across, and
//! says where its children meet.

use super::exchange::ControlCall;
use super::request::KnownRanks;
use crate::control::mesh::Mesh;
use crate::control::runs::Values;
use crate::health::timeout::{self, POLL_INTERVAL};
use crate::segment::entry::Record;
use crate::{Error, ErrorKind, Result, Session, Stopwatch, UniqueId, wire};

impl Session {
    /// The id for a communicator of `members`, which are ranks of this one. All get the same for one `label`.
    ///
    /// They meet at the first member, whose session must last until they have joined. So the child needs neither
    /// the maker of this session's id nor any rank that it leaves out.
    pub fn child_id(&self, label: &[u8], members: &[usize]) -> UniqueId {
        let id = self.id().derive(label);
        let Some(&first) = members.first() else { return id };
        let contact =
            self.segment().record(first).and_then(|record| record.contact).filter(|_| self.machines() > 1);
        let id = contact.map_or(id, |contact| id.with_root(&contact.address));
        let machine = |rank: usize| self.members()[rank].machine;
        if members.iter().all(|&member| machine(member) == machine(first)) { id.enclosed() } else { id }
    }

    /// What the [join](crate::Join::known) of a child with these `members` need not learn again.
    ///
    /// They must all keep this session until they have joined, and stay on their machines.
    pub fn known_ranks(&self, members: &[usize]) -> Option<KnownRanks> {
        let record = |(rank, &member)| Some(Record { rank, ..self.segment().record(member)? });
        self.watched.mesh.as_ref()?;
        members.iter().enumerate().map(record).collect::<Option<_>>().map(KnownRanks)
    }

    /// Opens this rank's routes, so that none is still being dialled when a neighbour leaves.
    pub(crate) fn call_neighbours(&self) -> Result<()> {
        let Some(mesh) = &self.watched.mesh else { return Ok(()) };
        let place = self.near().partition_point(|&rank| rank < self.rank());
        self.distances().for_each(|distance| mesh.call(self.rank_at(distance, place)));
        let (began, mut warned) = (Stopwatch::start(), false);
        for neighbour in mesh.peers() {
            loop {
                let rings = self.segment().rings();
                if mesh.has_reached(neighbour).map_err(|error| self.fail(error))? {
                    break;
                }
                self.check_now()?;
                self.late(neighbour, &"initialisation", began.elapsed(), &mut warned)?;
                self.segment().sleep(rings, POLL_INTERVAL);
            }
        }
        Ok(())
    }

    /// The powers of two below the machine count.
    fn distances(&self) -> impl Iterator<Item = usize> + use<> {
        let machines = self.machines();
        (0..).map(|power| 1 << power).take_while(move |&distance| distance < machines)
    }

    /// The rank at `place`, counting round, on the machine `distance` after this one.
    fn rank_at(&self, distance: usize, place: usize) -> usize {
        let machine = (self.members()[self.rank()].machine + distance) % self.machines();
        let ranks = &self.machines[machine];
        ranks[place % ranks.len()]
    }
}

impl ControlCall<'_> {
    /// Turns the values of this machine's ranks into all ranks'.
    ///
    /// The machines' lowest ranks double what they know at each step, and then tell their own machines.
    pub fn exchange_between_machines(&mut self, mesh: &Mesh, mut known: Values) -> Result<Values> {
        let (session, is_lowest) = (self.session, self.session.rank() == self.near[0]);
        for distance in session.distances().filter(|_| is_lowest) {
            mesh.post(session.rank_at(distance, 0), known.clone());
            let more = self.await_values(mesh, session.rank_at(session.machines() - distance, 0))?;
            known.iter_mut().zip(more).for_each(|(known, more)| known.merge(more));
        }
        if self.near.len() > 1 {
            let own = is_lowest.then(|| wire::encode(&known));
            known = wire::decode(&self.exchange_nearby(&own.unwrap_or_default())?[0]).unwrap_or_default();
        }
        if !known.iter().all(|runs| runs.covers(session.ranks())) {
            let message =
                format!("{} did not gather one value from each rank; please report this bug", self.name);
            return Err(Error::new(ErrorKind::Internal, message));
        }
        Ok(known)
    }

    fn await_values(&self, mesh: &Mesh, sender: usize) -> Result<Values> {
        let (session, began) = (self.session, Stopwatch::start());
        loop {
            let rings = session.segment().rings();
            match mesh.collect(sender) {
                (Some(values), _) => return Ok(values),
                (None, false) => return Err(session.departure(sender, &self.name)),
                (None, true) => session.check_now()?,
            }
            self.judge_wait(&[sender], began)?;
            session.segment().sleep(rings, timeout::nap(self.near.len()));
        }
    }
}
