//! Both ends of the traffic. A connection's first byte tells the backend what to do.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const ECHO: u8 = b'e';
const CHUNK: usize = 128 << 10;
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub enum Direction {
    Up = b'u' as isize,
    Down = b'd' as isize,
}

pub struct Backend {
    pub address: SocketAddr,
    /// Bytes that have arrived, at either end.
    arrived: Arc<AtomicU64>,
}

impl Backend {
    pub fn start(address: Ipv4Addr) -> Result<Self> {
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
        let listener = TcpListener::bind((address, 7000))?;
        let backend = Self { address: listener.local_addr()?, arrived: Arc::default() };
        let arrived = Arc::clone(&backend.arrived);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let arrived = Arc::clone(&arrived);
                thread::spawn(move || serve(stream, &arrived));
            }
        });
        Ok(backend)
    }

    /// Megabits a second on one stream, counted by the receiver after a third of `period` to gather speed.
    pub fn transfer(&self, address: SocketAddr, direction: Direction, period: Duration) -> Result<f64> {
        let mut stream = connect(address, PATIENCE)?;
        stream.write_all(&[direction as u8])?;
        let mut chunk = vec![0; CHUNK];
        let mut run_for = |period| {
            let (start, before) = (Instant::now(), self.arrived.load(Relaxed));
            while start.elapsed() < period {
                match direction {
                    Direction::Up => stream.write_all(&chunk)?,
                    Direction::Down => receive(&mut stream, &mut chunk, &self.arrived)?,
                }
            }
            let kilobytes = u32::try_from((self.arrived.load(Relaxed) - before) / 1000)?;
            Ok(f64::from(kilobytes) / 125.0 / start.elapsed().as_secs_f64())
        };
        run_for(period / 3)?;
        run_for(period)
    }
}

fn receive(stream: &mut TcpStream, chunk: &mut [u8], arrived: &AtomicU64) -> io::Result<()> {
    let length = stream.read(chunk)?;
    arrived.fetch_add(length as u64, Relaxed);
    if length == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
}

fn serve(mut stream: TcpStream, arrived: &AtomicU64) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut first, mut chunk) = ([0], Vec::new());
    stream.read_exact(&mut first)?;
    while first == [ECHO] {
        stream.write_all(&first)?;
        stream.read_exact(&mut first)?;
    }
    chunk.resize(CHUNK, 0);
    loop {
        if first == [Direction::Up as u8] {
            receive(&mut stream, &mut chunk, arrived)
        } else {
            stream.write_all(&chunk)
        }?;
    }
}

fn connect(address: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, patience)?;
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// A connection on which one byte has gone to the backend and come back.
pub fn open(address: SocketAddr) -> io::Result<TcpStream> {
    probe(address, PATIENCE)
}

pub fn probe(address: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let mut stream = connect(address, patience)?;
    ping(&mut stream)?;
    Ok(stream)
}

pub fn ping(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(&[ECHO])?;
    stream.read_exact(&mut [0])
}

/// How often a second `work` succeeds, one after the other. At such rates the node's NAT now and then loses a connection.
pub fn rate(period: Duration, mut work: impl FnMut() -> io::Result<()>) -> Result<f64> {
    let (start, mut done, mut may_fail) = (Instant::now(), 0.0, true);
    while start.elapsed() < period {
        match work() {
            Ok(()) => done += 1.0,
            Err(error) if std::mem::take(&mut may_fail) => eprintln!("lab: one attempt failed: {error}"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(done / start.elapsed().as_secs_f64())
}
