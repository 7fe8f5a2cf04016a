//! Random scripts of writes, pauses, half-closes and resets must have the same result through tailport and over a
//! plain socket.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use lab::eventually_within;
use socket2::SockRef;

use crate::WORLD;
use crate::connections::route_to_listener;

const TIMEOUT: Duration = Duration::from_secs(20);
/// The most data that an end may leave unread. It fits any receive buffer, so no step depends on buffer sizes.
const MAX_UNREAD: usize = 32 << 10;

/// The client is end 0, and the backend end 1.
type End = usize;

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Writes data that the other end does not read yet.
    Write(End, usize),
    /// Writes data. After a pause, the other end reads it and all earlier data.
    Transfer(End, usize, Duration),
    Pause(Duration),
    HalfClose(End),
    /// Sends a FIN, or a reset if the end has unread data. Only used as the last step.
    Close(End),
    /// Only used as the last step.
    Reset(End),
}

fn script(seed: u64) -> Vec<Step> {
    let mut rng = Rng::with_seed(seed);
    let (mut steps, mut unread, mut is_open) = (Vec::new(), [0; 2], [true; 2]);
    for _ in 0..rng.usize(..8) {
        let (end, pause, size) = (rng.usize(..2), Duration::from_millis(rng.u64(..40)), rng.usize(1..12_000));
        steps.push(match rng.u8(..8) {
            0..4 if is_open[end] && unread[end] + size <= MAX_UNREAD => {
                unread[end] += size;
                Step::Write(end, size)
            }
            4 | 5 if is_open[end] => {
                unread[end] = 0;
                Step::Transfer(end, size * rng.usize(1..200), pause)
            }
            6 if is_open[end] => {
                is_open[end] = false;
                Step::HalfClose(end)
            }
            _ => Step::Pause(pause),
        });
    }
    let end = rng.usize(..2);
    steps.push(if rng.bool() { Step::Reset(end) } else { Step::Close(end) });
    steps
}

/// What the remaining end sees after the last step.
#[derive(Debug, PartialEq)]
struct Outcome {
    unread_bytes: usize,
    is_intact: bool,
    /// None for a FIN.
    read_error: Option<ErrorKind>,
    can_still_write: bool,
}

fn run(steps: &[Step], ends: [TcpStream; 2], seed: u64) -> Result<Outcome> {
    let (mut rng, mut unread) = (Rng::with_seed(seed), [Vec::new(), Vec::new()]);
    let mut random_bytes = |size| {
        let mut bytes = vec![0; size];
        rng.fill(&mut bytes);
        bytes
    };
    for end in &ends {
        end.set_nodelay(true)?;
        end.set_read_timeout(Some(TIMEOUT))?;
        end.set_write_timeout(Some(TIMEOUT))?;
    }
    let mut last = 0;
    for step in steps {
        match *step {
            Step::Write(end, size) => {
                let bytes = random_bytes(size);
                (&ends[end]).write_all(&bytes)?;
                unread[end].extend(bytes);
            }
            Step::Transfer(end, size, pause) => {
                let (bytes, mut writer) = (random_bytes(size), &ends[end]);
                let mut received = vec![0; unread[end].len() + size];
                thread::scope(|scope| {
                    scope.spawn(|| writer.write_all(&bytes));
                    thread::sleep(pause);
                    (&ends[1 - end]).read_exact(&mut received)
                })?;
                ensure!(received == [std::mem::take(&mut unread[end]), bytes].concat(), "a transfer changed");
            }
            Step::Pause(pause) => thread::sleep(pause),
            Step::HalfClose(end) => ends[end].shutdown(Shutdown::Write)?,
            Step::Close(end) | Step::Reset(end) => {
                wait_until_delivered(&ends[end], unread[1 - end].len())?;
                SockRef::from(&ends[end]).set_linger(matches!(step, Step::Reset(_)).then_some(Duration::ZERO))?;
                last = end;
            }
        }
    }
    let mut left = ends.into_iter().nth(1 - last).context("no such end")?;
    let mut received = Vec::new();
    let read_error = left.read_to_end(&mut received).err().map(|error| error.kind());
    Ok(Outcome {
        unread_bytes: received.len(),
        is_intact: received == unread[last],
        read_error,
        can_still_write: poll(|| Ok(left.write(b"?").is_err())).is_err(),
    })
}

/// Waits until no data to or from an end is in flight, because network delay would change the result of a close or a
/// reset.
fn wait_until_delivered(end: &TcpStream, unread: usize) -> Result<()> {
    poll(|| Ok(unread == 0 || end.peek(&mut vec![0; unread])? == unread))?;
    // A socket that has had both FINs has no peer, and nothing to send.
    let Ok(peer) = end.peer_addr() else { return Ok(()) };
    let ports = [end.local_addr()?.port(), peer.port()].map(|port| format!(":{port:04X}"));
    poll(|| {
        let table = fs::read_to_string("/proc/thread-self/net/tcp")?;
        let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        Ok(!rows
            .any(|row| row[1].ends_with(&ports[0]) && row[2].ends_with(&ports[1]) && !row[4].starts_with("00000000:")))
    })
}

/// Checks every few milliseconds, because a script is that short.
fn poll(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    eventually_within(TIMEOUT, "a step is done", || {
        for _ in 0..20 {
            if is_done()? {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(3));
        }
        anyhow::bail!("not done yet")
    })
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn random_scripts_end_as_they_do_over_a_plain_socket() -> Result<()> {
    let world = WORLD.read();
    let through_tailport = route_to_listener(&world, "scripts", 7805)?;
    let plain = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut differences = Vec::new();
    for seed in 0..env::var("SCRIPTS").map_or(Ok(100), |count| count.parse())? {
        let steps = script(seed);
        let expected = run(&steps, [TcpStream::connect(plain.local_addr()?)?, plain.accept()?.0], seed)?;
        assert!(expected.is_intact, "seed {seed}: the script itself loses data");
        let outcome =
            run(&steps, through_tailport(0)?.into(), seed).with_context(|| format!("seed {seed}: {steps:?}"))?;
        if outcome != expected {
            differences.push(format!("seed {seed}: {steps:?} gave {outcome:?}, and not {expected:?}"));
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
    Ok(())
}
