//! Events, which read the virtual clock.

use super::queue::Work;
use super::{Driver, Handle, Object};
use crate::code::*;

const BLOCKING_SYNC: u32 = 1;
const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

#[derive(Clone, Copy)]
pub struct Event {
    timed: bool,
    /// The job of its latest recording.
    job: Option<u64>,
    /// When that job ran.
    time: Option<u64>,
}

impl Driver {
    pub fn create_event(&mut self, device: usize, flags: u32) -> Answer<Handle> {
        let timed = flags & DISABLE_TIMING == 0;
        require(
            flags & !(BLOCKING_SYNC | DISABLE_TIMING | INTERPROCESS) == 0,
            INVALID_VALUE,
        )?;
        require(flags & INTERPROCESS == 0 || !timed, INVALID_VALUE)?;
        Ok(self.add(
            device,
            Object::Event(Event {
                timed,
                job: None,
                time: None,
            }),
        ))
    }

    fn event(&mut self, device: usize, handle: Handle) -> Answer<&mut Event> {
        match self.object(device, handle)? {
            Object::Event(event) => Ok(event),
            _ => Err(INVALID_HANDLE),
        }
    }

    pub fn record(&mut self, device: usize, handle: Handle) -> Answer {
        self.event(device, handle)?;
        let job = self.submit(&[device], Work::Record(handle));
        let event = self.event(device, handle)?;
        (event.job, event.time) = (Some(job), None);
        Ok(())
    }

    pub(super) fn stamp(&mut self, device: usize, handle: Handle, job: u64, time: u64) {
        if let Ok(event) = self.event(device, handle)
            && event.job == Some(job)
        {
            event.time = Some(time);
        }
    }

    pub fn wait_for_event(&mut self, device: usize, handle: Handle) -> Answer {
        let job = self.event(device, handle)?.job;
        job.map_or(Ok(()), |job| self.wait(device, job))
    }

    pub fn milliseconds(&mut self, device: usize, start: Handle, end: Handle) -> Answer<f32> {
        let (start, end) = (*self.event(device, start)?, *self.event(device, end)?);
        let recorded = |event: Event| event.timed && event.job.is_some();
        require(recorded(start) && recorded(end), INVALID_HANDLE)?;
        let (start, end) = start.time.zip(end.time).ok_or(NOT_READY)?;
        Ok(((end as f64 - start as f64) / 1e6) as f32)
    }
}
