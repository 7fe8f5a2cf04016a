//! The benchmark's client and backend. A connection's first byte tells the backend what to do.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const ECHO: u8 = b'e';
/// The backend answers, and closes first.
const FETCH: u8 = b'f';
const CHUNK: usize = 128 << 10;
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub enum Direction {
    Up = b'u' as isize,
    Down = b'd' as isize,
    /// With the congestion control that most nodes have, whatever this machine's is.
    DownWithCubic = b'c' as isize,
}

pub struct Backend {
    pub address: SocketAddr,
    /// Bytes that have arrived, at either end.
    arrived: Arc<AtomicU64>,
}

impl Backend {
    pub fn start(address: IpAddr) -> Result<Self> {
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
        let echo = UdpSocket::bind(backend.address)?;
        thread::spawn(move || {
            while let Ok((_, client)) = echo.recv_from(&mut [0]) {
                let _ = echo.send_to(&[ECHO], client);
            }
        });
        Ok(backend)
    }

    /// Returns the megabits per second that one stream receives, after a warm-up of a third of `period`.
    pub fn transfer(&self, address: SocketAddr, direction: Direction, period: Duration) -> Result<f64> {
        self.transfer_on(connect(address, TIMEOUT)?, direction, period)
    }

    pub fn transfer_on(&self, mut stream: TcpStream, direction: Direction, period: Duration) -> Result<f64> {
        stream.write_all(&[direction as u8])?;
        let mut chunk = vec![0; CHUNK];
        let mut run_for = |period| {
            let (start, before) = (Instant::now(), self.arrived.load(Relaxed));
            while start.elapsed() < period {
                match direction {
                    Direction::Up => stream.write_all(&chunk)?,
                    Direction::Down | Direction::DownWithCubic => receive(&mut stream, &mut chunk, &self.arrived)?,
                }
            }
            self.mbps_since(start, before)
        };
        run_for(period / 3)?;
        run_for(period)
    }

    /// Returns the total megabits per second of `streams` parallel downloads.
    pub fn downloads(&self, address: SocketAddr, streams: usize, period: Duration) -> Result<f64> {
        let (streams, is_over) =
            ((0..streams).map(|_| open(address)).collect::<Result<Vec<_>, _>>()?, AtomicBool::new(false));
        let download = |mut stream: TcpStream| {
            let mut chunk = vec![0; CHUNK];
            stream.write_all(&[Direction::Down as u8])?;
            while !is_over.load(Relaxed) {
                receive(&mut stream, &mut chunk, &self.arrived)?;
            }
            io::Result::Ok(())
        };
        thread::scope(|scope| {
            let downloads: Vec<_> = streams.into_iter().map(|stream| scope.spawn(|| download(stream))).collect();
            thread::sleep(period / 3);
            let (start, before) = (Instant::now(), self.arrived.load(Relaxed));
            thread::sleep(period);
            let speed = self.mbps_since(start, before);
            is_over.store(true, Relaxed);
            for download in downloads {
                download.join().map_err(|_| anyhow!("a download panicked"))??;
            }
            speed
        })
    }

    fn mbps_since(&self, start: Instant, arrived_before: u64) -> Result<f64> {
        let kilobytes = u32::try_from((self.arrived.load(Relaxed) - arrived_before) / 1000)?;
        Ok(f64::from(kilobytes) / 125.0 / start.elapsed().as_secs_f64())
    }

    /// The total data that has arrived since the start.
    pub fn gigabytes(&self) -> Result<f64> {
        Ok(f64::from(u32::try_from(self.arrived.load(Relaxed) / 1_000_000)?) / 1000.0)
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
    if first == [FETCH] {
        return stream.write_all(&first);
    }
    if first == [Direction::DownWithCubic as u8] {
        rustix::net::sockopt::set_tcp_congestion(&stream, "cubic")?;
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

pub fn connect(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Opens a connection, and waits for the backend to echo one byte.
pub fn open(address: SocketAddr) -> io::Result<TcpStream> {
    probe(address, TIMEOUT)
}

pub fn probe(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let mut stream = connect(address, timeout)?;
    ping(&mut stream)?;
    Ok(stream)
}

pub fn ping(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(&[ECHO])?;
    stream.read_exact(&mut [0])
}

/// Sends one datagram from a new port and waits for the reply, as a DNS client does.
pub fn udp_request(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((std::net::Ipv4Addr::UNSPECIFIED, 0))?;
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    socket.send_to(&[ECHO], address)?;
    socket.recv(&mut [0])?;
    Ok(socket)
}

/// Makes one request after which the backend closes the connection, as an HTTP/1.0 server does.
pub fn fetch(address: SocketAddr) -> io::Result<()> {
    let (mut stream, mut answer) = (connect(address, TIMEOUT)?, Vec::new());
    stream.write_all(&[FETCH])?;
    stream.read_to_end(&mut answer)?;
    if answer == [FETCH] { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// Runs `work` in a loop, and returns the runs per second. Every run must succeed.
pub fn rate(period: Duration, mut work: impl FnMut() -> io::Result<()>) -> Result<f64> {
    let (start, mut done) = (Instant::now(), 0.0);
    while start.elapsed() < period {
        work()?;
        done += 1.0;
    }
    Ok(done / start.elapsed().as_secs_f64())
}
