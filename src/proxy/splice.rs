//! A download's bulk, passed from the backend to the engine inside the kernel.

use std::io;
use std::time::Duration;

use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, splice};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpStream, unix};
use tokio::time::timeout;

use super::frame::SMALL;
use super::tally::Tally;

const LARGEST_FRAME: usize = 256 << 10;
/// The kernel shrinks a user's pipes once there are many, so an idle connection keeps none.
const IDLE: Duration = Duration::from_secs(1);

/// Sends frames for as long as much is flowing. The stream's end is left for the caller to find.
pub async fn while_busy(from: &TcpStream, to: &mut unix::WriteHalf<'_>, tally: &Tally) -> io::Result<()> {
    let Ok((outlet, inlet)) = pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC) else { return Ok(()) };
    let fill = || Ok(splice(from, None, &inlet, None, LARGEST_FRAME, SpliceFlags::NONBLOCK)?);
    while let length @ 1.. = timeout(IDLE, from.async_io(Interest::READABLE, fill)).await.unwrap_or(Ok(0))? {
        to.write_u32(u32::try_from(length).map_err(io::Error::other)?).await?;
        let (engine, mut left) = (to.as_ref(), length);
        while left > 0 {
            let empty = || Ok(splice(&outlet, None, engine, None, left, SpliceFlags::NONBLOCK)?);
            left -= engine.async_io(Interest::WRITABLE, empty).await?;
        }
        tally.count_sent(length);
        if length < SMALL {
            break;
        }
    }
    Ok(())
}
